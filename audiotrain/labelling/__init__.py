"""Making labels from audio: transcripts, speakers, music tags and phone alignments. Start reading at `label.py`."""
