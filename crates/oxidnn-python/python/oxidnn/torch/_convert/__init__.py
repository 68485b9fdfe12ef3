"""Converting a model: `swap` changes the classes of its modules, `trace` reads their forwards, and `program` finds the
`chain`s in what was read and runs them."""
