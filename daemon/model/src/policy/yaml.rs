//! Where each part of a file was written, and the limits on a file.
//!
//! serde_yaml reads the sections from this tree, not from the text. Its own parser keeps no
//! positions, turns the name `1.10` into `1.1`, and takes quadratic time over deep nesting before
//! it refuses. Scalars stay text here, because only the key knows what `off` or `1e3` means.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use saphyr_parser::{Event, Marker, Parser, ScalarStyle, ScanError, Span, StrInput};

use super::Result;
use super::error::{Location, PolicyError, Source};
use super::spelling::{self, MISSING, NOT_A_LIST, NOT_A_MAP, NOT_A_VALUE, Parsed};

/// The largest policy file, in bytes.
pub const LARGEST_FILE: usize = 1 << 20;
const DEEPEST: usize = 64;
/// What a tree may weigh with its aliases expanded: its text, and `NODE_WEIGHT` a node.
const HEAVIEST: usize = 2 * LARGEST_FILE;
const NODE_WEIGHT: usize = 64;

#[derive(Clone)]
pub(crate) struct Node {
    pub value: Value,
    pub at: Location,
}

#[derive(Clone)]
pub(crate) enum Value {
    /// Nothing follows the key.
    Empty,
    /// `null` or `~`.
    Null,
    Scalar {
        text: Rc<str>,
        quoted: bool,
    },
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub key: Rc<str>,
    pub key_at: Location,
    pub node: Node,
}

impl Node {
    pub fn is_nothing(&self) -> bool {
        matches!(self.value, Value::Empty | Value::Null)
    }

    pub fn entries(&self) -> Result<&[Entry]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            Value::Empty | Value::Null => Ok(&[]),
            _ => Err(self.at.error(NOT_A_VALUE)),
        }
    }

    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries().ok()?.iter().find(|entry| &*entry.key == key)
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entry(key).map(|entry| &entry.node)
    }

    /// A list's items; a lone value is a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            Value::Empty | Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    /// Its one value, as `read` takes it.
    pub fn value<T>(&self, read: impl FnOnce(&str) -> Parsed<T>) -> Result<T> {
        let said = match &self.value {
            Value::Scalar { text, .. } => spelling::one_line(text).and_then(read),
            Value::Empty | Value::Null => Err(MISSING.into()),
            Value::List(_) => Err(NOT_A_LIST.into()),
            Value::Map(_) => Err(NOT_A_MAP.into()),
        };
        said.map_err(|why| self.at.error(why))
    }

    /// The text of a value, or of a list's items with `separator` between them.
    pub fn joined(&self, separator: &str) -> Result<String> {
        let text = |node: &Self| node.value(|text| Ok(text.to_owned()));
        match &self.value {
            Value::List(items) => {
                Ok(items.iter().map(text).collect::<Result<Vec<_>>>()?.join(separator))
            }
            _ => text(self),
        }
    }
}

struct Anchored {
    node: Node,
    weight: usize,
    height: usize,
}

struct Builder<'a> {
    source: &'a Arc<Source>,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchored>,
    weight: usize,
    /// The greatest depth reached inside the node that is being read.
    deepest: usize,
}

pub(crate) fn parse(name: &str, text: &str, is_file: bool) -> Result<Node> {
    if text.len() > LARGEST_FILE {
        return Err(PolicyError::new(format!("{name}: a policy may be at most 1 MiB long")));
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let source = Arc::new(Source { name: name.into(), text, is_file });
    let mut builder = Builder {
        parser: Parser::new_from_str(&source.text),
        source: &source,
        anchors: HashMap::new(),
        weight: 0,
        deepest: 0,
    };
    // The parser would take a NUL for the end, and a crash can leave a file padded with them.
    if let Some(nul) = source.text.find('\0') {
        let line = source.text[..nul].matches('\n').count() + 1;
        let at = builder.at(Span::empty(Marker::new(0, line, 0)));
        return Err(at.error("a NUL byte: the file is damaged, or is not UTF-8 text"));
    }
    builder.document()
}

impl<'a> Builder<'a> {
    fn document(&mut self) -> Result<Node> {
        let mut document: Option<Node> = None;
        loop {
            match self.next()? {
                (Event::StreamEnd, span) => {
                    return Ok(document.unwrap_or(Node { value: Value::Empty, at: self.at(span) }));
                }
                (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
                (event, span) => match self.node(event, span, 0)? {
                    Node { value: Value::Empty, .. } => {}
                    node if document.is_none() => document = Some(node),
                    node => return Err(node.at.error("a second YAML document; a policy is one")),
                },
            }
        }
    }

    fn next(&mut self) -> Result<(Event<'a>, Span)> {
        match self.parser.next_event() {
            Some(event) => event.map_err(|error| self.malformed(&error)),
            None => Err(PolicyError::new(format!("{}: the text ends early", self.source.name))),
        }
    }

    fn malformed(&self, error: &ScanError) -> PolicyError {
        let at = self.at(Span::empty(*error.marker()));
        // The parser may notice a tab only on the line after it.
        let mut nearby =
            self.source.text.lines().enumerate().skip(at.line.saturating_sub(2)).take(3);
        match nearby.find(|(_, line)| line.trim_start_matches(' ').starts_with('\t')) {
            Some((index, _)) => Location { line: index + 1, column: 0, ..at }
                .error("this line is indented with a tab; YAML allows only spaces"),
            None if error.info().contains("recursion limit") => too_deep(&at),
            None => at.error(format!("not valid YAML: {}", error.info())),
        }
    }

    fn at(&self, span: Span) -> Location {
        let (line, column) = (span.start.line(), span.start.col());
        let width = if span.end.line() == line { span.end.col().saturating_sub(column) } else { 1 };
        Location { source: self.source.clone(), line, column, width }
    }

    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<Node> {
        let at = self.at(span);
        if depth > DEEPEST {
            return Err(too_deep(&at));
        }
        let weight_before = self.weight;
        let deepest_before = std::mem::replace(&mut self.deepest, depth);
        self.weight += NODE_WEIGHT;
        let (value, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                if let Some(tag) = tag.as_ref().filter(|tag| !tag.is_yaml_core_schema()) {
                    return Err(at.error(format!("the YAML tag {tag} means nothing in a policy")));
                }
                self.weight += text.len();
                let quoted =
                    style != ScalarStyle::Plain || tag.is_some_and(|tag| tag.suffix == "str");
                (scalar(&text, quoted), anchor)
            }
            Event::SequenceStart(anchor, _) => (self.list(depth)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(depth)?, anchor),
            Event::Alias(anchor) => {
                let anchored = self.anchors.get(&anchor);
                let anchored = anchored.ok_or_else(|| at.error("an alias to its own anchor"))?;
                self.weight += anchored.weight;
                self.deepest = depth + anchored.height;
                (anchored.node.value.clone(), 0)
            }
            _ => return Err(at.error("not valid YAML: a value is missing")),
        };
        if self.deepest > DEEPEST {
            return Err(too_deep(&at));
        }
        if self.weight > HEAVIEST {
            return Err(at.error("the policy has too many entries once its aliases are expanded"));
        }
        let node = Node { value, at };
        if anchor != 0 {
            let (weight, height) = (self.weight - weight_before, self.deepest - depth);
            self.anchors.insert(anchor, Anchored { node: node.clone(), weight, height });
        }
        self.deepest = self.deepest.max(deepest_before);
        Ok(node)
    }

    fn child(&mut self, depth: usize) -> Result<Option<Node>> {
        match self.next()? {
            (Event::SequenceEnd | Event::MappingEnd, _) => Ok(None),
            (event, span) => self.node(event, span, depth + 1).map(Some),
        }
    }

    fn list(&mut self, depth: usize) -> Result<Value> {
        std::iter::from_fn(|| self.child(depth).transpose()).collect::<Result<_>>().map(Value::List)
    }

    fn map(&mut self, depth: usize) -> Result<Value> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut lines: HashMap<Rc<str>, usize> = HashMap::new();
        while let Some(Node { value, at: key_at }) = self.child(depth)? {
            let Value::Scalar { text: key, quoted } = value else {
                return Err(key_at.error("a key must be a plain name"));
            };
            let mut node = self.child(depth)?.ok_or_else(|| key_at.error(MISSING))?;
            if matches!(node.value, Value::Empty | Value::List(_) | Value::Map(_)) {
                node.at = key_at.clone();
            }
            if let Some(first) = lines.insert(key.clone(), key_at.line) {
                return Err(key_at.error(format!("duplicate key `{key}`; line {first} has it too")));
            }
            if &*key == "<<" && !quoted {
                merged = merged_entries(&node)?;
            } else {
                entries.push(Entry { key, key_at, node });
            }
        }
        let mut taken: HashSet<Rc<str>> = lines.into_keys().collect();
        merged.retain(|entry| taken.insert(entry.key.clone()));
        Ok(Value::Map(merged.into_iter().chain(entries).collect()))
    }
}

fn scalar(text: &str, quoted: bool) -> Value {
    match text {
        "" if !quoted => Value::Empty,
        "~" | "null" | "Null" | "NULL" if !quoted => Value::Null,
        _ => Value::Scalar { text: text.into(), quoted },
    }
}

fn merged_entries(node: &Node) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for map in node.items() {
        let Value::Map(more) = &map.value else {
            return Err(node.at.error("`<<` merges a map, or a list of maps"));
        };
        entries.extend(more.iter().cloned());
    }
    Ok(entries)
}

fn too_deep(at: &Location) -> PolicyError {
    at.error(format!("the policy is nested more than {DEEPEST} deep"))
}
