//! The `metrics` section.

use std::net::{Ipv4Addr, SocketAddr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::key::{Key, Spelling};
use super::spelling::{Said, switch, whole};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MetricsPolicy {
    /// Where Prometheus metrics are served; nowhere by default.
    pub listen: Option<SocketAddr>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct MetricsKeys {
    /// The address that serves /metrics, such as 127.0.0.1:9477. A bare port is on loopback.
    listen: Key<Option<SocketAddr>>,
}

impl MetricsKeys {
    pub fn lay(self, metrics: &mut MetricsPolicy) {
        self.listen.lay(&mut metrics.listen);
    }
}

impl Spelling for Option<SocketAddr> {
    fn scalar(text: &str) -> Said<Self> {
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
