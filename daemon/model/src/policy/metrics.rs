//! The `metrics` section.

use std::net::{Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::key::{Key, Layer, PolicySection, Section, Spelling};
use super::spelling::{Parsed, switch, whole};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetricsPolicy {
    /// Where Prometheus metrics are served; nowhere by default.
    pub listen: Option<SocketAddr>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MetricsKeys {
    /// The address that serves /metrics, such as 127.0.0.1:9477. A bare port is on loopback.
    listen: Key<Option<SocketAddr>>,
}

impl PolicySection for MetricsPolicy {
    type Keys = Section<MetricsKeys>;

    fn merge(&mut self, keys: Key<Self::Keys>, _: Layer) -> super::Result<()> {
        let keys = keys.keys().unwrap_or_default();
        keys.listen.merge(&mut self.listen);
        Ok(())
    }
}

impl Spelling for Option<SocketAddr> {
    fn scalar(text: &str) -> Parsed<Self> {
        let text = text.trim();
        if switch(text) == Some(false) {
            return Ok(None);
        } else if whole(text).is_some() {
            return Ok(Some((Ipv4Addr::LOCALHOST, u16::scalar(text)?).into()));
        }
        let address = text.replace("localhost:", "127.0.0.1:").parse();
        (address.map(Some))
            .map_err(|_| format!("`{text}` is not an address and port, such as 127.0.0.1:9477"))
    }
}
