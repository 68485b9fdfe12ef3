//! Decoding the text files that hold command lines.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// `source` as UTF-8. It is UTF-8 itself unless a byte-order mark says UTF-16. What does not decode becomes U+FFFD.
pub fn decoded(source: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(source)
}

/// Whether decoded text shows that its bytes were something else. UTF-16 and UTF-32 decode as UTF-8 full of NULs.
pub fn is_garbled(text: &str) -> bool {
    text.contains(['\0', char::REPLACEMENT_CHARACTER])
}

/// What to say of such text.
pub const NOT_TEXT: &str = "it has bytes that are neither UTF-8 nor UTF-16 after a byte-order mark; save it as UTF-8";
