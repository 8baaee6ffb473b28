//! One value, in any of the spellings that people and their tools produce.

use super::error::hint;
use crate::idset::{IdSet, Numbered};

/// A value, or what is wrong with it.
pub(crate) type Parsed<T> = Result<T, String>;

pub(crate) const MISSING: &str = "a value is missing";
pub(crate) const NOT_A_LIST: &str = "expected one value here, not a list";
pub(crate) const NOT_A_MAP: &str = "expected one value here, not `key: value` entries";
pub(crate) const NOT_A_VALUE: &str = "expected `key: value` entries here";
const LONGEST_VALUE: usize = 4095;

/// `on`, `true` and `yes`, and their opposites, in any letter case.
pub(crate) fn switch_word(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "on" | "true" | "yes" => Some(true),
        "off" | "false" | "no" => Some(false),
        _ => None,
    }
}

pub(crate) fn switch(text: &str) -> Option<bool> {
    switch_word(text).or(whole(text).filter(|number| *number <= 1).map(|number| number == 1))
}

/// Also `6.7108864e+07`, `3.0` and `1_000`, which templates make of whole numbers.
pub(crate) fn whole(text: &str) -> Option<u64> {
    const LARGEST_EXACT_FLOAT: f64 = (1u64 << 53) as f64;
    let text = text.trim();
    if !text.starts_with(|c: char| c.is_ascii_digit() || c == '+') {
        return None;
    }
    let digits = text.replace('_', "");
    digits.parse().ok().or_else(|| {
        let number: f64 = digits.parse().ok()?;
        (number.fract() == 0.0 && number <= LARGEST_EXACT_FLOAT).then_some(number as u64)
    })
}

pub(crate) fn one_line(text: &str) -> Parsed<&str> {
    match text {
        _ if text.contains(['\0', '\n', '\r']) => {
            Err("a value cannot hold a line break or a NUL".into())
        }
        _ if text.len() > LONGEST_VALUE => Err("this value is too long".into()),
        _ => Ok(text),
    }
}

pub(crate) fn is_word(text: &str, word: &str) -> bool {
    text.trim().eq_ignore_ascii_case(word)
}

pub(crate) fn number<T: TryFrom<u64>>(text: &str, least: u64, most: u64) -> Parsed<T> {
    let number = whole(text).filter(|number| (least..=most).contains(number));
    (number.and_then(|number| number.try_into().ok()))
        .ok_or_else(|| format!("`{text}` is not a whole number from {least} to {most}"))
}

/// One of `choices`. Any spelling of off stands for `off`, `never` or `none`, and any spelling of
/// on for `on` or `always`.
pub(crate) fn choice<'a>(text: &str, choices: &[&'a str]) -> Parsed<&'a str> {
    let text = text.trim();
    let meant: &[&str] = match switch(text) {
        Some(false) => &["off", "never", "none"],
        Some(true) => &["on", "always"],
        None => &[text],
    };
    let found = choices.iter().find(|name| meant.iter().any(|m| m.eq_ignore_ascii_case(name)));
    found.copied().ok_or_else(|| format!("`{text}` is not a choice here; {}", hint(text, choices)))
}

pub(crate) fn ids<T: Numbered>(text: &str) -> Parsed<IdSet<T>> {
    match text.parse::<IdSet<T>>() {
        Ok(ids) if ids.is_empty() => Err("this list cannot be empty".into()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

/// The names that serde lists when it meets an unknown field or variant.
pub(crate) fn expected(message: &str) -> impl Iterator<Item = &str> {
    let names = message.rsplit_once(", expected ").map_or("", |(_, names)| names);
    names.split('`').skip(1).step_by(2)
}
