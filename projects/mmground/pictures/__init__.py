"""Pictures that come from no photograph file: synthetic scenes, and the frames of videos."""
