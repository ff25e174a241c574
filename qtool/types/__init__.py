"""What stored bytes mean. A type is a row that names an element, a packing and a scaling."""
