//! The `memory` section, which two controllers share.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Result;
use super::key::{Key, Layer, PolicySection, Section};
use crate::huge_pages::HugePagesMode;
use crate::memory_guard::GuardMode;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MemoryPolicy {
    pub huge_pages: HugePagesMode,
    pub guard: GuardMode,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MemoryKeys {
    /// `auto` puts the running server's shared memory on transparent huge pages; `off` leaves it as it is.
    huge_pages: Key<HugePagesMode>,
    /// `on` cancels a query before memory runs out, or past its class's limit; `report` only records it.
    guard: Key<GuardMode>,
}

impl PolicySection for MemoryPolicy {
    type Keys = Section<MemoryKeys>;

    fn merge(&mut self, keys: Key<Self::Keys>, _: Layer) -> Result<()> {
        let keys = keys.keys().unwrap_or_default();
        keys.huge_pages.merge(&mut self.huge_pages);
        keys.guard.merge(&mut self.guard);
        Ok(())
    }
}
