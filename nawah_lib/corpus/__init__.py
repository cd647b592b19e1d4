"""Users' files, in whatever form they come, as a stream of documents."""
