//! Wrapping text for the terminal.

use numasteer_model::text::printable;
use textwrap::{Options, WordSplitter};

/// Printable `text` after `lead`, with further lines indented as far. Paths and keys stay whole.
pub fn beside(lead: &str, text: &str, columns: usize) -> String {
    let indent = " ".repeat(lead.len());
    let options = Options::new(columns).initial_indent(lead).subsequent_indent(&indent);
    let options = options.break_words(false).word_splitter(WordSplitter::NoHyphenation);
    textwrap::fill(&printable(text), options) + "\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_word_stays_whole_and_beside_its_lead() {
        let text = super::beside("At  ", "/a/long/path-name or not", 12);
        assert_eq!(text, "At  /a/long/path-name\n    or not\n");
    }
}
