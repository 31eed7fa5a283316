"""What dq-detr-open learns from beside Flickr30k's captions: texts about absent things, and about places."""
