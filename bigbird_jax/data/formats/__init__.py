"""One reader for each format. A corpus's readers yield records, and a document's gives prose.

A library that serves one format is imported when that format is met.
"""
