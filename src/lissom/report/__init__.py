"""Results as one offline HTML file, or as terminal text."""
