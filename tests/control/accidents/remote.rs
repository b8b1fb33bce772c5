//! Servers that go away, lose their cache, or cannot flush.
