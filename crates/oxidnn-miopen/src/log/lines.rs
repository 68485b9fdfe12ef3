//! From decoded text to logical lines: line ends, terminal escapes and continuations.

use std::io::{self, BufRead, BufReader, Read};

use super::commands::{has_command, mentions_base};
use super::encoding::hidden_command;

/// The longest line that is kept whole.
pub const LONGEST: usize = 1 << 20;

/// When an overlong line is searched piece by piece, the pieces overlap by more than a command's first words.
const OVERLAP: usize = 256;

/// Calls `visit` with the number and the text of each line, continuations joined. A line that may hold a command and is
/// too long to keep has no text.
pub fn for_each(text: impl Read, mut visit: impl FnMut(usize, Option<&str>)) -> io::Result<()> {
    let mut reader = BufReader::new(text);
    let mut bytes = Vec::new();
    let mut numbering = Numbering::default();
    let mut after_cr = false;
    let mut pending: Option<(usize, String)> = None;
    loop {
        let Piece { end, was_cut, held_command } = next_piece(&mut reader, &mut bytes)?;
        let is_rest_of_crlf = after_cr && end == Some(b'\n') && bytes.is_empty();
        if was_cut && (held_command || pending.is_some()) {
            visit(pending.take().map_or(numbering.line(), |(first, _)| first), None);
        } else if !is_rest_of_crlf {
            let text = clean(&String::from_utf8_lossy(&bytes));
            let was_continued = pending.is_some();
            let (first, mut line) = match pending.take() {
                Some((first, start)) => (first, start + " " + text.trim_start().trim_start_matches('>')),
                None => (numbering.line(), text),
            };
            let may_continue =
                |_: &usize| end.is_some() && (was_continued || !is_comment(&line) && mentions_base(&line));
            match continued(&line).filter(may_continue) {
                _ if was_continued && line.len() > LONGEST => visit(first, None),
                Some(length) => {
                    line.truncate(length);
                    pending = Some((first, line));
                }
                None => visit(first, Some(&line)),
            }
        }
        match end {
            None => return Ok(()),
            Some(b'\r') => numbering.carriage_returns += 1,
            Some(_) => numbering.line_feeds += 1,
        }
        after_cr = end == Some(b'\r');
    }
}

pub fn is_comment(line: &str) -> bool {
    line.trim_start().starts_with('#')
}

#[derive(Default)]
struct Numbering {
    line_feeds: usize,
    carriage_returns: usize,
}

impl Numbering {
    /// A lone CR redraws a progress bar, so it counts only as long as the file has shown no other line end.
    fn line(&self) -> usize {
        1 + if self.line_feeds > 0 { self.line_feeds } else { self.carriage_returns }
    }
}

struct Piece {
    /// CR or LF, unless the file ended.
    end: Option<u8>,
    /// Whether it was too long, so that nothing of it is kept.
    was_cut: bool,
    /// Whether what was cut may have held a command.
    held_command: bool,
}

/// Reads up to the next CR or LF into `bytes`.
fn next_piece(reader: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<Piece> {
    let mut was_cut = false;
    let mut held_command = false;
    bytes.clear();
    loop {
        let buffer = reader.fill_buf()?;
        let length = buffer.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(buffer.len());
        let end = buffer.get(length).copied();
        let done = length < buffer.len() || buffer.is_empty();
        bytes.extend_from_slice(&buffer[..length]);
        reader.consume(length + usize::from(end.is_some()));
        if bytes.len() > LONGEST || (was_cut && done) {
            let text = String::from_utf8_lossy(bytes);
            held_command = held_command || has_command(&text) || hidden_command(&text).is_some();
            was_cut = true;
            bytes.drain(..if done { bytes.len() } else { bytes.len() - OVERLAP });
        }
        if done {
            return Ok(Piece { end, was_cut, held_command });
        }
    }
}

/// The length of the line without the mark by which a POSIX shell, cmd or PowerShell continues it.
fn continued(line: &str) -> Option<usize> {
    ["\\", " ^", " `"].iter().find_map(|mark| line.trim_end().strip_suffix(mark)).map(str::len)
}

/// Drops terminal escapes and invisible marks, and undoes what word processors do to dashes and quotes.
fn clean(text: &str) -> String {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return text.to_owned();
    }
    // Bytes that do not decode are harmless at the ends of a line, where a writer was cut off.
    let text = text.trim_matches(char::REPLACEMENT_CHARACTER);
    // Stripping drops control characters too, but NUL bytes must stay: they show that a line is in UTF-16.
    let pieces = Vec::from_iter(text.split('\0').map(|piece| anstream::adapter::strip_str(piece).to_string()));
    let mut cleaned = String::with_capacity(text.len());
    for next in pieces.join("\0").chars() {
        match next {
            '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}' => {}
            '\u{2010}'..='\u{2013}' | '\u{2212}' => cleaned.push('-'),
            '\u{2014}' => cleaned.push_str("--"),
            '\u{2018}' | '\u{2019}' => cleaned.push('\''),
            '\u{201c}' | '\u{201d}' => cleaned.push('"'),
            _ => cleaned.push(next),
        }
    }
    cleaned
}
