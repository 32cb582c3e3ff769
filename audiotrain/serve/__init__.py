"""The server and its page. It needs the extra `serve`."""
