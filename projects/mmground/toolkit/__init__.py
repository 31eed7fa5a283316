"""The application on top of the plugin: inference, labelling, fine-tuning, export and the commands."""
