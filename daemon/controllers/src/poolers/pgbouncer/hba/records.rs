//! The words of pg_hba.conf, split as PostgreSQL splits them.

use bstr::{BString, ByteSlice};

/// One line's fields. Neither it nor a field is empty.
pub type Record = Vec<Vec<Token>>;

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub text: BString,
    /// Only a token that starts with a quote loses its special meaning.
    quoted: bool,
}

pub fn split(text: &[u8]) -> Vec<Record> {
    let mut records = Vec::new();
    let mut lines = text.split_str("\n").map(|line| line.trim_end_with(|c| c == '\r'));
    while let Some(mut piece) = lines.next() {
        let mut line = Vec::new();
        while let Some(continued) = piece.strip_suffix(b"\\") {
            line.extend(continued);
            piece = lines.next().unwrap_or_default();
        }
        line.extend(piece);
        records.extend(Some(fields(&line)).filter(|record| !record.is_empty()));
    }
    records
}

/// A line that splits into these fields again.
pub fn join(fields: &[Vec<Token>]) -> Vec<u8> {
    bstr::join(" ", fields.iter().map(|field| bstr::join(",", field.iter().map(Token::written))))
}

pub fn quoted(text: &[u8]) -> Vec<u8> {
    [b"\"", &text.replace("\"", "\"\"")[..], b"\""].concat()
}

/// A comma straight after a token continues its field.
fn fields(line: &[u8]) -> Record {
    let mut fields = Record::new();
    let mut bytes = line.iter().copied().peekable();
    let mut field_goes_on = false;
    loop {
        while bytes.next_if(|&c| is_separator(c)).is_some() {}
        if matches!(bytes.peek(), None | Some(b'#')) {
            return fields;
        }
        let mut token = Token { text: BString::default(), quoted: bytes.peek() == Some(&b'"') };
        let mut in_quotes = false;
        while let Some(c) = bytes.next_if(|&c| in_quotes || !(is_separator(c) || c == b'#')) {
            if c != b'"' || (in_quotes && bytes.next_if_eq(&b'"').is_some()) {
                token.text.push(c);
            } else {
                in_quotes = !in_quotes;
            }
        }
        match fields.last_mut() {
            Some(field) if field_goes_on => field.push(token),
            _ => fields.push(vec![token]),
        }
        field_goes_on = bytes.peek() == Some(&b',');
    }
}

fn is_separator(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b',')
}

impl Token {
    pub fn is(&self, keyword: &str) -> bool {
        !self.quoted && self.text == keyword
    }

    pub fn after(&self, sign: u8) -> Option<&[u8]> {
        self.text.strip_prefix(&[sign]).filter(|_| !self.quoted)
    }

    /// The file of `@file`.
    pub fn list(&self) -> Option<&[u8]> {
        self.after(b'@').filter(|file| !file.is_empty())
    }

    /// A regular expression is one in quotes too. Before 16 it is a name.
    pub fn pattern(&self, major: u32) -> Option<&[u8]> {
        self.text.strip_prefix(b"/").filter(|_| major >= 16)
    }

    fn written(&self) -> Vec<u8> {
        let is_plain = |&c: &u8| !is_separator(c) && !b"#\"\\".contains(&c);
        match self.text.split_first() {
            Some(_) if !self.quoted && self.text.iter().all(is_plain) => self.text.to_vec(),
            Some((&first, rest)) if !self.quoted => [vec![first], quoted(rest)].concat(),
            _ => quoted(&self.text),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_means_the_same_when_it_is_written_out_again() {
        let records =
            super::split(b"host \"all\", caf\xe9 +\"a b\",x\"\"\"y#\",\"\" a\\ all \"open");
        assert_eq!(super::split(&super::join(&records[0])), records);
        assert_eq!(records[0].iter().map(Vec::len).collect::<Vec<_>>(), [1, 2, 3, 1, 1, 1]);
    }
}
