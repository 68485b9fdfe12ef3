//! From bytes to logical lines: encodings, line ends, terminal escapes, comments and continuations.

use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::words::PROGRAM;

/// The longest line that is kept whole.
pub const LONGEST: usize = 1 << 20;

/// Calls `visit` with the number and the text of each line that is not a comment, continuations joined. A line that
/// names the program and is too long to keep has no text.
pub fn for_each(mut source: impl Read, mut visit: impl FnMut(usize, Option<&str>)) -> io::Result<()> {
    let mut head = Vec::new();
    source.by_ref().take(4096).read_to_end(&mut head)?;
    // Without a byte-order mark, UTF-16 shows in the zero half of most characters.
    let zeros = |parity: usize| head.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
    let encoding =
        [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|&(half, _)| zeros(half) > head.len() / 4 + zeros(1 - half));
    // A lone CR redraws a progress bar, unless the file has no other line ends.
    let cr_ends_lines = !head.contains(&b'\n');
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(encoding.map(|(_, encoding)| encoding)).bom_override(true).utf8_passthru(true);
    let mut reader = BufReader::new(decoder.build(head.as_slice().chain(source)));

    let (mut bytes, mut number, mut after_cr) = (Vec::new(), 1, false);
    let mut pending: Option<(usize, String)> = None;
    loop {
        let Piece { end, was_cut, names_program } = next_piece(&mut reader, &mut bytes)?;
        let crlf = after_cr && end == Some(b'\n') && bytes.is_empty();
        if was_cut && (names_program || pending.is_some()) {
            visit(pending.take().map_or(number, |(first, _)| first), None);
        } else if !crlf {
            let text = clean(&String::from_utf8_lossy(&bytes));
            let was_continued = pending.is_some();
            let (first, mut line) = match pending.take() {
                Some((first, start)) => (first, start + " " + text.trim_start().trim_start_matches('>')),
                None if text.trim_start().starts_with('#') => (number, String::new()),
                None => (number, text),
            };
            match continued(&line).filter(|_| end.is_some() && (was_continued || line.contains(PROGRAM))) {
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
            Some(b'\r') => number += usize::from(cr_ends_lines),
            Some(_) => number += usize::from(!(crlf && cr_ends_lines)),
        }
        after_cr = end == Some(b'\r');
    }
}

struct Piece {
    /// CR or LF, unless the file ended.
    end: Option<u8>,
    /// Whether it was too long, so that nothing of it is kept.
    was_cut: bool,
    /// Whether what was cut named the program.
    names_program: bool,
}

/// Reads up to the next CR or LF into `bytes`.
fn next_piece(reader: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<Piece> {
    let names_program = |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(PROGRAM);
    let (mut too_long, mut named) = (false, false);
    bytes.clear();
    loop {
        let buffer = reader.fill_buf()?;
        let length = buffer.iter().position(|byte| b"\r\n".contains(byte)).unwrap_or(buffer.len());
        let (end, done) = (buffer.get(length).copied(), length < buffer.len() || buffer.is_empty());
        bytes.extend_from_slice(&buffer[..length]);
        reader.consume(length + usize::from(end.is_some()));
        if bytes.len() > LONGEST || (too_long && done) {
            (too_long, named) = (true, named || names_program(bytes));
            bytes.drain(..if done { bytes.len() } else { bytes.len() - PROGRAM.len() });
        }
        if done {
            return Ok(Piece { end, was_cut: too_long, names_program: named });
        }
    }
}

/// The length of the line without the mark by which a POSIX shell, cmd or PowerShell continues it.
fn continued(line: &str) -> Option<usize> {
    ["\\", " ^", " `"].iter().find_map(|mark| line.trim_end().strip_suffix(mark)).map(str::len)
}

/// Drops colour codes and invisible marks, and undoes what word processors do to dashes and quotes.
fn clean(text: &str) -> String {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return text.to_owned();
    }
    let (mut cleaned, mut chars) = (String::with_capacity(text.len()), text.chars().peekable());
    while let Some(next) = chars.next() {
        match next {
            '\x1b' if chars.next_if_eq(&'[').is_some() => drop(chars.find(|c| ('@'..='~').contains(c))),
            '\0' | '\x1a' | '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}' => {}
            // A stray byte between words is nothing. Inside one, it stays and makes the word an error.
            char::REPLACEMENT_CHARACTER => {
                while chars.next_if_eq(&next).is_some() {}
                if cleaned.ends_with(|c: char| !c.is_whitespace()) {
                    cleaned.push(if chars.peek().is_none_or(|&c| c.is_whitespace() || c == '-') { ' ' } else { next });
                }
            }
            '\u{2010}'..='\u{2013}' | '\u{2212}' => cleaned.push('-'),
            '\u{2014}' => cleaned.push_str("--"),
            '\u{2018}' | '\u{2019}' => cleaned.push('\''),
            '\u{201c}' | '\u{201d}' => cleaned.push('"'),
            _ => cleaned.push(next),
        }
    }
    cleaned
}
