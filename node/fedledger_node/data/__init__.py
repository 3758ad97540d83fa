"""Reading a bank's files into typed tables: file formats, parsing, schemas and profiling."""
