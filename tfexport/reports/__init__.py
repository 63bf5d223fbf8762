"""Results as pages: one description of each, rendered as text, Markdown, JUnit XML or HTML."""
