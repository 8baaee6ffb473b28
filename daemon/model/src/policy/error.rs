//! What is wrong with a policy, and where.

use std::fmt;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::text::printable;

/// A bad policy: one that is malformed, or that this host can never satisfy.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyError {
    pub message: String,
    pub at: Option<Location>,
}

pub(crate) struct Source {
    pub name: String,
    pub text: String,
    /// An override is one value, so line numbers would say nothing.
    pub is_file: bool,
}

/// A place in a policy file, or an override.
#[derive(Clone)]
pub struct Location {
    pub(crate) source: Arc<Source>,
    /// From 1.
    pub(crate) line: usize,
    /// In characters, from 0.
    pub(crate) column: usize,
    pub(crate) width: usize,
}

pub(crate) type Result<T> = std::result::Result<T, PolicyError>;

impl PolicyError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), at: None }
    }
}

impl Location {
    pub fn error(&self, message: impl Into<String>) -> PolicyError {
        PolicyError { message: message.into(), at: Some(self.clone()) }
    }

    /// What a web page left behind on this line or the one before, where a parser notices it.
    fn pasted_debris(&self) -> Option<String> {
        let mut nearby =
            self.source.text.lines().zip(1..).take(self.line).skip(self.line.saturating_sub(2));
        nearby.find_map(|(text, line): (&str, usize)| {
            if text.starts_with("```") {
                Some(format!("line {line} is a Markdown code fence"))
            } else {
                text.contains('\u{a0}').then(|| format!("line {line} has a no-break space"))
            }
        })
    }

    fn excerpt(&self) -> Option<String> {
        const WIDEST: usize = 400;
        let line = self.source.text.lines().nth(self.line.checked_sub(1)?)?;
        if !self.source.is_file || line.len() > WIDEST {
            return None;
        }
        let offset = |column| line.char_indices().nth(column).map_or(line.len(), |(at, _)| at);
        let span = offset(self.column)..offset(self.column + self.width.max(1));
        let snippet = Snippet::source(line)
            .line_start(self.line)
            .annotation(AnnotationKind::Primary.span(span));
        Some(Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]))
    }
}

/// The candidate that `typed` most likely stands for.
pub fn nearest<S: AsRef<str>>(typed: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    const LONGEST_NAME: usize = 200;
    if typed.len() > LONGEST_NAME {
        return None;
    }
    let typed = typed.to_lowercase();
    let scored = candidates.into_iter().filter_map(|candidate| {
        let name = candidate.as_ref().to_lowercase();
        let edits = strsim::osa_distance(&typed, &name);
        let shortened = typed.len() >= 4 && name.contains(&typed);
        (edits <= typed.len().max(name.len()).div_ceil(3) || shortened)
            .then_some((edits, candidate))
    });
    scored.min_by_key(|(edits, _)| *edits).map(|(_, candidate)| candidate)
}

/// The tail of a message about a word that is not among `choices`.
pub(crate) fn hint(typed: &str, choices: &[&str]) -> String {
    match nearest(typed, choices) {
        Some(choice) => format!("did you mean `{choice}`?"),
        None => format!("the choices are {}", choices.join(", ")),
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = printable(&self.message);
        let Some(at) = &self.at else { return f.write_str(&message) };
        write!(f, "{at}: {message}")?;
        if let Some(debris) = at.pasted_debris() {
            write!(f, " ({debris})")?;
        }
        at.excerpt().map_or(Ok(()), |excerpt| write!(f, "\n{excerpt}"))
    }
}

impl std::error::Error for PolicyError {}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.source.name))?;
        if self.source.is_file { write!(f, ":{}:{}", self.line, self.column + 1) } else { Ok(()) }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl PartialEq for Location {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}
