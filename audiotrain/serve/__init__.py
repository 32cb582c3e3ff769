"""An OpenAI-compatible server and its web page. They need the extra `serve`."""
