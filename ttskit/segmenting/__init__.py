"""Long recordings to rows: pauses, subtitles, scripts and cuts."""
