//! What the operator asks for.

mod engine;
mod steering;

pub use engine::{EngineMode, EnginePolicy};
pub use steering::{Assign, PlacementPolicy, PoolerPolicy, PoolsPolicy, Rule, Selection, Strategy};

/// A whole, valid policy, with `extends`, drop-ins and conditions already folded in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    pub host: HostPolicy,
    pub engine: EnginePolicy,
    pub pools: PoolsPolicy,
    pub placement: PlacementPolicy,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostPolicy {
    pub hugepages: Option<HugePages>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HugePages {
    /// The engine uses none; the pool is left alone.
    Off,
    /// As many as the engine needs.
    Auto,
    Sized {
        size: crate::Bytes,
        page_size: Option<crate::Bytes>,
        nodes: Selection<crate::NodeSet>,
    },
}

impl Policy {
    /// What a launched server is given: `engine.settings`, and what `host.hugepages` implies.
    pub fn server_settings(&self) -> std::collections::BTreeMap<String, String> {
        let mut settings = self.engine.settings.clone();
        if let Some(hugepages) = &self.host.hugepages {
            let wanted = if *hugepages == HugePages::Off { "off" } else { "on" };
            settings.insert("huge_pages".into(), wanted.into());
        }
        if let Some(HugePages::Sized { page_size: Some(size), .. }) = &self.host.hugepages {
            settings.insert("huge_page_size".into(), size.to_string());
        }
        settings
    }
}
