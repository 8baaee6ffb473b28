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

pub const UNKNOWN: &str = "-";

pub fn known<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| UNKNOWN.into(), show)
}

pub fn cpus(time: f64) -> String {
    // The sum of no times is -0.0.
    format!("{:.2}", time.abs())
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// A piece of what `status` prints. Its text may be a user's: it is escaped where it is shown.
#[derive(Clone, Debug, PartialEq)]
pub enum Block {
    Line {
        label: &'static str,
        text: String,
    },
    /// A heading that begins with `>` has its column aligned to the right.
    Table {
        headings: Vec<&'static str>,
        rows: Vec<Vec<String>>,
    },
}

impl Block {
    /// Nothing if there are no rows.
    pub fn table<const N: usize>(
        headings: [&'static str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Option<Self> {
        let rows: Vec<Vec<String>> = rows.into_iter().map(Vec::from).collect();
        (!rows.is_empty()).then(|| Self::Table { headings: headings.into(), rows })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_shown_and_letters_kept() {
        assert_eq!(super::printable("café\n\x1b[2J"), "café\\n\\u{1b}[2J");
    }
}
