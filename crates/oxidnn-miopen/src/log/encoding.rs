//! Naming the cause when a command is in another encoding than its file. Such a command is reported, and never run.

use super::commands::has_command;

const UNMARKED_UTF16: &str = "this line does not decode: it has a NUL byte beside each letter, as UTF-16 has where no \
    byte-order mark starts the file (PowerShell's >> appends such text); save the whole file as UTF-8";

const UTF8_AFTER_UTF16: &str = "this line does not decode: the file starts as UTF-16, and goes on as UTF-8; save the \
    whole file as UTF-8";

/// If a line that shows no command hides one, the message for it.
pub fn hidden_command(line: &str) -> Option<&'static str> {
    if line.contains('\0') && has_command(&line.replace('\0', "")) {
        return Some(UNMARKED_UTF16);
    }
    if line.is_ascii() {
        return None;
    }
    // Read as UTF-16, each pair of ASCII letters became one character.
    let hides_utf8 = |bytes_of: fn(u16) -> [u8; 2]| {
        let bytes = Vec::from_iter(line.encode_utf16().flat_map(bytes_of));
        String::from_utf8_lossy(&bytes).lines().any(has_command)
    };
    (hides_utf8(u16::to_le_bytes) || hides_utf8(u16::to_be_bytes)).then_some(UTF8_AFTER_UTF16)
}
