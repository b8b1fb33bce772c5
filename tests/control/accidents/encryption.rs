//! Wrong keys, and ciphers over other data.
