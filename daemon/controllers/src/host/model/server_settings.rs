//! `host.hugepages` sets two of a launched server's settings too.

use std::collections::BTreeMap;

use crate::Bytes;
use crate::policy::spelling::switch;
use crate::policy::{ClusterPolicy, HugePages, PolicyError, Result};

impl ClusterPolicy {
    /// What a launched server is given: `engine.settings`, and what `host.hugepages` implies.
    pub fn server_settings(&self) -> BTreeMap<String, String> {
        let mut settings = self.engine.settings.clone();
        if let Some(uses_pool) = self.host.server_uses_pool() {
            let wanted = if uses_pool { "on" } else { "off" };
            settings.insert("huge_pages".into(), wanted.into());
        }
        if let Some(size) = self.host.huge_pool().and_then(|pool| pool.page_size) {
            settings.insert("huge_page_size".into(), size.to_string());
        }
        settings
    }
}

pub(crate) fn agree_with_settings(policy: &mut ClusterPolicy) -> Result<()> {
    let ClusterPolicy { host, engine, origins, .. } = policy;
    let (Some(wanted), Some(hugepages)) = (host.server_uses_pool(), &mut host.hugepages) else {
        return Ok(());
    };
    let contradiction = |name: &str, value: &str| -> PolicyError {
        let why = format!("`{name}: {value}` contradicts `host.hugepages`, which sets it");
        origins.error(&format!("engine.settings.{name}"), why)
    };
    if let Some(value) = engine.settings.get("huge_pages").filter(|v| switch(v) != Some(wanted)) {
        return Err(contradiction("huge_pages", value));
    }
    if let (HugePages::Pool(pool), Some(value)) = (hugepages, engine.settings.get("huge_page_size"))
    {
        // PostgreSQL reads a bare number as kilobytes, and 0 as the default size.
        let size = value.parse::<u32>().map(|kb| Bytes::kib(kb.into())).or(value.parse()).ok();
        let size = size.filter(|size| *size != Bytes::ZERO);
        if pool.page_size.is_some() && pool.page_size != size {
            return Err(contradiction("huge_page_size", value));
        }
        pool.page_size = size;
    }
    Ok(())
}
