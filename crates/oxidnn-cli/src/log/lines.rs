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
        let (end, cut_a_command) = next_piece(&mut reader, &mut bytes)?;
        let crlf = after_cr && end == Some(b'\n') && bytes.is_empty();
        if cut_a_command {
            visit(number, None);
        } else if !crlf {
            let text = clean(&String::from_utf8_lossy(&bytes));
            let (first, mut line) = match pending.take() {
                Some((first, start)) => (first, start + " " + text.trim_start().trim_start_matches('>')),
                None => (number, text),
            };
            if line.trim_start().starts_with('#') {
                line.clear();
            }
            match continued(&line).filter(|_| end.is_some() && line.len() <= LONGEST) {
                Some(start) => pending = Some((first, start.to_owned())),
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

/// Reads up to the next CR or LF, and returns that. Of a line that is too long nothing is kept, and the flag says
/// whether it named the program.
fn next_piece(reader: &mut impl BufRead, bytes: &mut Vec<u8>) -> io::Result<(Option<u8>, bool)> {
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
            return Ok((end, named));
        }
    }
}

/// The line without the mark by which a POSIX shell, cmd or PowerShell continues it.
fn continued(line: &str) -> Option<&str> {
    let line = line.trim_end();
    line.strip_suffix('\\')
        .or_else(|| line.strip_suffix(" ^"))
        .or_else(|| line.strip_suffix(" `"))
        .filter(|start| start.contains(PROGRAM))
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
            char::REPLACEMENT_CHARACTER if cleaned.chars().next_back().is_none_or(char::is_whitespace) => {}
            char::REPLACEMENT_CHARACTER
                if chars.clone().find(|&c| c != next).is_none_or(|c| c.is_whitespace() || c == '-') =>
            {
                cleaned.push(' ')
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
