"""The Layout Editor's stored value and its merge with an upstream layout."""
