//! The `memory` section.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;

use crate::policy::Result;
use crate::policy::key::{Key, Layer, PolicySection, SCALAR, Section, Spelling};
use crate::policy::spelling::{Parsed, is_word, switch};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemoryPolicy {
    pub huge_pages: HugePagesMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HugePagesMode {
    #[default]
    Auto,
    Off,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MemoryKeys {
    /// `auto` puts the running server's shared memory on transparent huge pages; `off` leaves it as it is.
    huge_pages: Key<HugePagesMode>,
}

impl PolicySection for MemoryPolicy {
    type Keys = Section<MemoryKeys>;

    fn merge(&mut self, keys: Key<Self::Keys>, _: Layer) -> Result<()> {
        keys.keys().unwrap_or_default().huge_pages.merge(&mut self.huge_pages);
        Ok(())
    }
}

impl Spelling for HugePagesMode {
    fn scalar(text: &str) -> Parsed<Self> {
        match switch(text) {
            Some(false) => Ok(Self::Off),
            Some(true) => Ok(Self::Auto),
            None if is_word(text, "auto") => Ok(Self::Auto),
            None => {
                Err(format!("`{text}` is not auto or off; a pool is sized by `host.hugepages`"))
            }
        }
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": SCALAR, "examples": ["auto", "off"]})
    }
}
