"""`mmground.runtime.fast.build_stages`, for a test loop of your own. It is part of the toolkit."""
