"""The texts that dq-detr-open trains on beside Flickr30k's captions: about absent things, and about places."""
