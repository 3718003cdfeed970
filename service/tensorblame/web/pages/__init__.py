"""A module to a page: `page` asks the Analyzer, and the template of that name draws it."""
