"""An OpenAI-compatible server, the recorder, and their web page. They need the extra `serve`."""
