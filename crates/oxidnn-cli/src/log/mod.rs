//! Reading driver commands out of logs, as people really paste them.

mod lines;
mod words;

use std::collections::HashMap;
use std::io::{self, Read};

use crate::bases;

/// Several times what a command with every flag has.
const MOST_WORDS: usize = 1000;

/// A distinct command of a log.
#[derive(Debug, PartialEq)]
pub struct Entry {
    /// Where it first stands, from 1.
    pub line: usize,
    /// How often it occurs, the counts in front of its lines included.
    pub count: u64,
    /// The base and its flags in the driver's terms, or why they cannot be had.
    pub words: Result<Vec<String>, String>,
    /// What was assumed in reading it.
    pub notices: Vec<String>,
}

/// The distinct commands of a log, in order. Memory grows only with their number.
pub fn read(source: impl Read) -> io::Result<Vec<Entry>> {
    let (mut entries, mut places) = (Vec::<Entry>::new(), HashMap::<Vec<String>, usize>::new());
    lines::for_each(source, |line, text| {
        let refusal = |why| Entry { line, count: 1, words: Err(why), notices: Vec::new() };
        let Some(text) = text else {
            let why = format!("a line with a command in it must be at most {} bytes long", lines::LONGEST);
            return entries.push(refusal(why));
        };
        for mut found in words::commands(text) {
            if found.words.len() > MOST_WORDS {
                entries.push(refusal(format!("a command must have at most {MOST_WORDS} words")));
                continue;
            }
            if let (true, Ok((base, _))) = (found.logged, bases::find(&found.words[0])) {
                found.notices.extend((base.from_logger)(&mut found.words));
            }
            match places.get(&found.words) {
                Some(&place) => entries[place].count = entries[place].count.saturating_add(found.count),
                None => {
                    places.insert(found.words.clone(), entries.len());
                    entries.push(Entry { line, count: found.count, words: Ok(found.words), notices: found.notices });
                }
            }
        }
    })?;
    Ok(entries)
}
