//! Users' text on its way to a terminal or a log.

/// Spells out control and direction characters, so that a name cannot move the cursor,
/// forge a line or reorder its neighbours.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_shown_and_letters_kept() {
        assert_eq!(super::printable("café\n\x1b[2J"), "café\\n\\u{1b}[2J");
    }
}
