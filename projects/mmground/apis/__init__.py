"""A module that stored configs import by name. mmdet's scripts do that before any config can be upgraded."""
