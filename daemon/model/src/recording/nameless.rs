//! Leaving the names out of a recording, so that it can be passed on.

use std::collections::BTreeMap;

use super::{Crowded, Frame, Survey, Surveys};
use crate::ClusterName;

/// Gives each name a number, the same in every frame, so that rules still match.
#[derive(Default)]
pub struct Aliases(BTreeMap<&'static str, BTreeMap<String, usize>>);

impl Aliases {
    pub fn hide_names(&mut self, frame: &mut Frame) {
        // Their words have the names in them.
        frame.decisions.clear();
        self.rename_clusters(&mut frame.observation.clusters);
        self.rename_clusters(&mut frame.policy.clusters);
        for cluster in frame.observation.clusters.values_mut() {
            cluster.databases.values_mut().for_each(|name| *name = self.of("database", name));
            for it in cluster.backends.iter_mut().map(|backend| &mut backend.identity) {
                self.rename([&mut it.database, &mut it.role, &mut it.application]);
            }
        }
        for steering in frame.policy.clusters.values_mut() {
            steering.pools.clients.iter_mut().for_each(|name| *name = self.of("program", name));
            let primary = steering.standby_of.as_ref().map(|it| self.of("cluster", it.as_str()));
            steering.standby_of = primary.as_deref().map(ClusterName::like);
        }
        for rule in frame.policy.clusters.values_mut().flat_map(|it| &mut it.pools.rules) {
            self.rename([&mut rule.database, &mut rule.role, &mut rule.application]);
        }
    }

    pub fn hide_names_in(&mut self, surveys: &mut Surveys) {
        self.rename_clusters(surveys);
        for survey in surveys.values_mut() {
            let Survey::Queries(Some(Crowded { apart: Some(apart), .. })) = survey else {
                continue;
            };
            for it in [&mut apart.long, &mut apart.short] {
                self.rename([&mut it.database, &mut it.role, &mut it.application]);
            }
        }
    }

    fn rename<T: AsRef<str> + From<String>>(&mut self, names: [&mut Option<T>; 3]) {
        for (kind, name) in ["database", "role", "application"].into_iter().zip(names) {
            *name = name.as_ref().map(|name| self.of(kind, name.as_ref()).into());
        }
    }

    fn rename_clusters<T>(&mut self, clusters: &mut BTreeMap<ClusterName, T>) {
        let renamed = std::mem::take(clusters).into_iter();
        *clusters = renamed
            .map(|(name, it)| (ClusterName::like(&self.of("cluster", name.as_str())), it))
            .collect();
    }

    fn of(&mut self, kind: &'static str, name: &str) -> String {
        let numbers = self.0.entry(kind).or_default();
        let next = numbers.len() + 1;
        format!("{kind}{}", numbers.entry(name.into()).or_insert(next))
    }
}
