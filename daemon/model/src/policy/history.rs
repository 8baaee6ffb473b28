//! The `history` section.

use std::ops::RangeInclusive;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::MapAccess;
use serde::{Deserialize, Serialize};

use super::key::{Key, Layer, PolicySection, Section, Spelling, or_scalar};
use super::spelling::{Parsed, whole};
use crate::Bytes;

const DAY: u64 = 86_400;
const KEEPS: RangeInclusive<u64> = 60..=3660 * DAY;
const SIZES: RangeInclusive<Bytes> = Bytes::mib(1)..=Bytes::gib(1024);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryPolicy {
    pub is_on: bool,
    pub keep: Duration,
    /// Of all the store's files together.
    pub size: Bytes,
}

impl Default for HistoryPolicy {
    fn default() -> Self {
        Self { is_on: true, keep: Duration::from_secs(14 * DAY), size: Bytes::mib(256) }
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct HistoryKeys {
    /// How long the past is kept, such as 14d or 36h.
    keep: Key<Keep>,
    /// The most disk space that it takes, such as 256MB.
    size: Key<Room>,
}

/// A switch, or keys, which turn it on.
pub(crate) struct History(Option<HistoryKeys>);
struct Keep(Duration);
struct Room(Bytes);

impl PolicySection for HistoryPolicy {
    type Keys = History;

    fn merge(&mut self, key: Key<History>, _: Layer) -> super::Result<()> {
        let default = Self::default();
        match key {
            Key::Absent => {}
            Key::Null => *self = default,
            Key::Given(History(keys)) => {
                self.is_on = keys.is_some();
                let HistoryKeys { keep, size } = keys.unwrap_or_default();
                keep.merge_or(&mut self.keep, default.keep);
                size.merge_or(&mut self.size, default.size);
            }
        }
        Ok(())
    }
}

impl Spelling for History {
    fn scalar(text: &str) -> Parsed<Self> {
        let is_on = bool::scalar(text).map_err(|why| format!("{why}; or give `keep` or `size`"))?;
        Ok(Self(is_on.then(HistoryKeys::default)))
    }

    fn map<'a, A: MapAccess<'a>>(entries: A) -> Result<Self, A::Error> {
        Section::map(entries).map(|Section(keys)| Self(Some(keys)))
    }

    fn blank() -> Parsed<Key<Self>> {
        Ok(Key::Absent)
    }

    fn schema(generator: &mut SchemaGenerator) -> Schema {
        or_scalar(Section::<HistoryKeys>::schema(generator))
    }
}

impl Spelling for Keep {
    fn scalar(text: &str) -> Parsed<Self> {
        let keep = crate::history::duration(text).filter(|keep| KEEPS.contains(&keep.as_secs()));
        keep.map(Self)
            .ok_or_else(|| format!("`{text}` is not a time from a minute to 10 years, such as 14d"))
    }
}

impl Spelling for Room {
    fn scalar(text: &str) -> Parsed<Self> {
        let size = whole(text).map(Bytes).or_else(|| text.parse().ok());
        (size.filter(|size| SIZES.contains(size)).map(Self))
            .ok_or_else(|| format!("`{text}` is not a size from 1MB to 1TB, such as 256MB"))
    }
}

impl From<Keep> for Duration {
    fn from(Keep(keep): Keep) -> Self {
        keep
    }
}

impl From<Room> for Bytes {
    fn from(Room(size): Room) -> Self {
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Document, Draft, Facts};

    fn merged(layers: &[&str]) -> Result<(bool, u64, Bytes), String> {
        let facts = Facts::default();
        let mut draft = Draft::new(&facts);
        for layer in layers {
            let document = Document::parse("p.yaml", &format!("history: {layer}")).unwrap();
            draft.merge(&document).map_err(|error| error.message)?;
        }
        let HistoryPolicy { is_on, keep, size } = draft.finish().unwrap().history;
        Ok((is_on, keep.as_secs() / 3600, size))
    }

    #[test]
    fn layers_merge_and_keys_turn_it_on() {
        assert_eq!(merged(&[]), Ok((true, 14 * 24, Bytes::mib(256))));
        assert_eq!(merged(&["{keep: 2 Days}", "Off"]), Ok((false, 48, Bytes::mib(256))));
        assert_eq!(merged(&["{keep: 36h}", "no", "{size: 1g}"]), Ok((true, 36, Bytes::gib(1))));
        assert_eq!(merged(&["{keep: 1w}", "{keep: null}"]), merged(&["off", "null"]));
    }

    #[test]
    fn a_value_without_its_unit_or_out_of_range_is_refused() {
        for (text, words) in [
            ("{keep: 14}", "such as 14d"),
            ("{keep: 5s}", "from a minute"),
            ("{keep: 99999999999999999999d}", "10 years"),
            ("{size: 256}", "such as 256MB"),
            ("{kepe: 1d}", "did you mean `keep`"),
            ("14d", "give `keep`"),
        ] {
            let why = merged(&[text]).unwrap_err();
            assert!(why.contains(words), "{text}: {why}");
        }
    }
}
