//! The policy, section by section. A new section is one field here.

use schemars::JsonSchema;
use serde::Deserialize;

use super::key::{Key, Layer, PolicySection};
use super::yaml::Node;
use super::{
    EnginePolicy, Facts, HistoryPolicy, HostPolicy, MemoryPolicy, MetricsPolicy, Origins,
    PlacementPolicy, PoolsPolicy, Result, Weights,
};
use crate::ClusterName;
use crate::classes::Class;
use crate::neighbours::Neighbour;

/// Makes the policy's types, the structs that a file is read into, and the code that merges the
/// two. A field's comment is its description in the JSON Schema.
macro_rules! sections {
    (
        each cluster { $(#[doc = $cluster_doc:literal] $cluster:ident: $Cluster:ty,)* }
        whole host { $(#[doc = $top_doc:literal] $top:ident: $Top:ty,)* }
    ) => {
        /// A whole, valid policy, with `extends`, drop-ins and conditions already merged.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Policy {
            /// The top level, which each cluster starts from.
            pub defaults: ClusterPolicy,
            /// In the order written. Without `clusters` it holds the top level, as `default`.
            pub named: Vec<(ClusterName, ClusterPolicy)>,
            /// Under `clusters: all`, for each cluster that has no entry.
            pub others: Option<ClusterPolicy>,
            pub has_clusters: bool,
            $(#[doc = $top_doc] pub $top: $Top,)*
        }

        /// What one cluster runs under.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct ClusterPolicy {
            /// The top level's. Its huge pages decide some of a launched server's settings.
            pub host: HostPolicy,
            $(#[doc = $cluster_doc] pub $cluster: $Cluster,)*
            pub origins: Origins,
        }

        /// The sections that one cluster can have of its own.
        #[derive(Clone, Default, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct ClusterKeys {
            $(#[doc = $cluster_doc] $cluster: Key<<$Cluster as PolicySection>::Keys>,)*
        }

        // The top level of a file. `C` is what `clusters` is read into.
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct TopKeys<C: Default> {
            /// Kernel settings. A key that is left out is a setting left alone.
            #[serde(default)]
            host: Key<<HostPolicy as PolicySection>::Keys>,
            $(
                #[doc = $cluster_doc]
                #[serde(default)]
                $cluster: Key<<$Cluster as PolicySection>::Keys>,
            )*
            $(#[doc = $top_doc] #[serde(default)] $top: Key<<$Top as PolicySection>::Keys>,)*
            /// `all` to attach to every cluster that runs, or each cluster's own sections by its name.
            #[serde(default)]
            clusters: C,
        }

        impl ClusterPolicy {
            pub const SECTIONS: &[&str] = &[$(stringify!($cluster),)*];
        }

        impl ClusterKeys {
            /// `node` is where they were written.
            pub fn merge(self, policy: &mut ClusterPolicy, node: &Node, facts: &Facts) -> Result<()> {
                let origins = &mut policy.origins;
                $(merge(&mut policy.$cluster, self.$cluster, stringify!($cluster), node, facts, origins)?;)*
                Ok(())
            }
        }

        impl<C: Default> TopKeys<C> {
            /// Returns `clusters`, which is merged last: a later file may change the defaults.
            pub fn merge(self, policy: &mut Policy, node: &Node, facts: &Facts) -> Result<C> {
                let defaults = &mut policy.defaults;
                merge(&mut defaults.host, self.host, "host", node, facts, &mut defaults.origins)?;
                ClusterKeys { $($cluster: self.$cluster,)* }.merge(defaults, node, facts)?;
                let origins = &mut defaults.origins;
                $(merge(&mut policy.$top, self.$top, stringify!($top), node, facts, origins)?;)*
                Ok(self.clusters)
            }
        }

        impl Policy {
            /// The names of the sections in which it differs from `old`.
            pub fn changed_sections(&self, old: &Self) -> Vec<&'static str> {
                let both = self.named.iter().filter_map(|(name, new)| Some((old.of(name)?, new)));
                let both: Vec<_> = both.chain([(&old.defaults, &self.defaults)]).collect();
                let clusters = |it: &Self| {
                    (Vec::from_iter(it.named.iter().map(|(name, _)| name.clone())), it.others.is_some())
                };
                let sections = [
                    ("host", old.defaults.host != self.defaults.host),
                    ("clusters", clusters(old) != clusters(self)),
                    $((stringify!($cluster), both.iter().any(|(a, b)| a.$cluster != b.$cluster)),)*
                    $((stringify!($top), old.$top != self.$top),)*
                ];
                sections.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name).collect()
            }
        }
    };
}

sections! {
    each cluster {
        /// Which PostgreSQL, and who runs it.
        engine: EnginePolicy,
        /// Where backends run: one pool of CPUs for each node.
        pools: PoolsPolicy,
        /// Where the shared segment lives.
        placement: PlacementPolicy,
        /// The pages that the shared segment is on, and the guard against running out of memory.
        memory: MemoryPolicy,
        /// CPU weights for kinds of backend. The first match wins.
        classes: Vec<Class>,
    }
    whole host {
        /// CPU weights and nodes for other systemd units.
        neighbours: Vec<Neighbour>,
        /// `off` only counts the classes' backends, and leaves the neighbours alone.
        weights: Weights,
        /// Prometheus metrics.
        metrics: MetricsPolicy,
        /// The past that `status --at` and `report` read; `off` stores nothing.
        history: HistoryPolicy,
    }
}

impl Policy {
    pub fn of(&self, cluster: &ClusterName) -> Option<&ClusterPolicy> {
        let named = self.named.iter().find(|(name, _)| name == cluster);
        named.map(|(_, policy)| policy).or(self.others.as_ref())
    }
}

/// Merges one section of the map `parent`, if that has it.
fn merge<S: PolicySection>(
    section: &mut S,
    keys: Key<S::Keys>,
    name: &str,
    parent: &Node,
    facts: &Facts,
    origins: &mut Origins,
) -> Result<()> {
    let Some(node) = parent.get(name) else { return Ok(()) };
    origins.note_all(name, node);
    section.merge(keys, Layer { node, facts, origins })
}
