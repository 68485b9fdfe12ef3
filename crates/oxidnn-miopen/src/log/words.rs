//! Splitting one command into its words, and finding where it ends.

use super::counts::is_count;
use crate::bases;
use crate::driver::takes_value;

pub const QUOTES: [char; 2] = ['\'', '"'];

/// A command's words, the base first.
pub struct Words<'a> {
    pub words: Vec<String>,
    /// The text that follows them.
    pub rest: &'a str,
    pub notices: Vec<String>,
}

/// The remaining items, if `text` follows a word in a Python or JSON list.
pub fn list_continuation(text: &str) -> Option<&str> {
    text.strip_prefix(QUOTES)?.trim_start().strip_prefix(',')
}

/// The items up to the end of a Python or JSON list.
pub fn list_items(text: &str) -> Words<'_> {
    let mut words = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() && !rest.starts_with([']', ')']) {
        let (item, after) = match rest.chars().next().filter(|quote| QUOTES.contains(quote)) {
            Some(quote) => rest[1..].split_once(quote).unwrap_or((&rest[1..], "")),
            None => rest.split_at(rest.find([',', ']', ')']).unwrap_or(rest.len())),
        };
        words.push(item.trim().to_owned());
        rest = after.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
    }
    Words { words, rest, notices: Vec::new() }
}

/// The words up to whatever ends a command: an operator, a redirection, a comment, the quote that closes it, the next
/// column of a table, or a count.
pub fn shell_words(text: &str) -> Words<'_> {
    let mut words = Vec::<String>::new();
    let mut notices = Vec::new();
    let mut rest = text;
    let mut is_value = false;
    let mut has_stray_word = false;
    loop {
        let next = rest.trim_start();
        let is_redirection = next.trim_start_matches(['1', '2']).starts_with('>');
        if next.is_empty() || next.starts_with(['#', '&', '<']) || is_redirection {
            break;
        }
        let expects_flag = !is_value && !words.is_empty();
        let is_next_column = rest[..rest.len() - next.len()].contains('\t');
        if expects_flag && !next.starts_with(['-', '$']) {
            // After a stray word, a number is more likely the value of a flag that lost its dash.
            if is_next_column || !has_stray_word && is_count(next) {
                break;
            }
            has_stray_word = true;
        }

        let quoted = next.chars().next().filter(|c| QUOTES.contains(c)).and_then(|quote| next[1..].split_once(quote));
        if let Some((word, after)) = quoted.filter(|(word, _)| !expects_flag || word.starts_with('-')) {
            is_value = !is_value && takes_value(word, after);
            words.push(word.to_owned());
            rest = after;
            continue;
        }

        let mut length = word_length(next);
        if is_value {
            length = value_length(&words, &next[..length]);
        }
        let (word, after) = next.split_at(length);
        rest = after;
        if word.starts_with('$') && expects_flag {
            notices.push(format!("the shell variable {word} is taken to be empty"));
        } else if !word.is_empty() {
            let word = unescaped(word, after);
            is_value = !is_value && takes_value(&word, after);
            words.extend(Some(word).filter(|word| !word.is_empty()));
        }
        if !after.starts_with(char::is_whitespace) {
            break;
        }
    }
    Words { words, rest, notices }
}

/// The length of the unquoted word that starts `text`.
fn word_length(text: &str) -> usize {
    // Some of MIOpen's solvers have names such as `ConvBinWinogradRxS<2-3>`, whose `>` redirects nothing.
    let mut is_in_brackets = false;
    let is_end = |&(at, c): &(usize, char)| {
        let ends_markup = text[at..].starts_with("**") || text[at..].starts_with("</");
        is_in_brackets |= c == '<';
        ends_markup || c.is_whitespace() || ";|`'\"".contains(c) || c == '>' && !is_in_brackets
    };
    text.char_indices().find(is_end).map_or(text.len(), |(at, _)| at)
}

fn unescaped(word: &str, after: &str) -> String {
    match word.strip_prefix("-\\") {
        Some(letter) => format!("-{letter}"),
        // Before a closing quote, a backslash is its escape or that of a newline in a JSON string.
        None if after.starts_with('"') => word.trim_end_matches("\\n").trim_end_matches('\\').to_owned(),
        // Markdown escapes underscores.
        None if word.starts_with("--") => word.replace("\\_", "_"),
        None => word.to_owned(),
    }
}

/// How much of `word` is the value of the flag that ends `words`. In `-F 1,12` the comma starts the next column of a CSV
/// file, but in `-R 0,2` it joins a list, and only the flag tells the two apart.
fn value_length(words: &[String], word: &str) -> usize {
    let Some(comma) = word.find(',') else { return word.strip_suffix(':').unwrap_or(word).len() };
    let flag = bases::find(&words[0]).ok().and_then(|(base, _)| base.flag(&words[words.len() - 1]));
    // The logger writes some lists in braces, with a space after each comma.
    if word.starts_with('{') || flag.is_none() {
        word.len()
    } else if flag.is_some_and(|flag| flag.takes_list()) {
        word.trim_end_matches(',').len()
    } else {
        comma
    }
}
