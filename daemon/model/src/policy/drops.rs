//! What stops when one policy takes the place of another.

use super::{ClusterPolicy, EngineMode, Policy};

impl ClusterPolicy {
    /// What `running` provides and this policy does not, each to follow the policy's name.
    /// Host settings are left to the plan, which has a row for each.
    pub fn drops_from(&self, running: &Self) -> Vec<String> {
        let engine = match (running.engine.mode, self.engine.mode) {
            (EngineMode::Attach, EngineMode::None) => Some(
                "drops the attached engine: PostgreSQL goes on, but is neither measured nor \
                 steered. To keep it, extend the policy in a file with `engine: {mode: attach}`",
            ),
            (EngineMode::Launch, EngineMode::None) => Some(
                "drops the launched engine: PostgreSQL goes on, but is neither measured, steered \
                 nor restarted. To keep it, extend the policy in a file with the `engine` section",
            ),
            (EngineMode::Launch, EngineMode::Attach) => {
                Some("drops the launched engine's supervision: it is not restarted if it dies")
            }
            _ => None,
        };
        let (old, new) = (&running.pools, &self.pools);
        let others = [
            (
                old.pooler.is_some() && new.pooler.is_none(),
                "drops the poolers (`pools.pooler`), and with them their clients",
            ),
            (
                old.rules.iter().any(|rule| !new.rules.contains(rule)),
                "drops rules that hold backends on a node (`pools.rules`)",
            ),
        ];
        let others = others.into_iter().filter_map(|(is_dropped, what)| is_dropped.then_some(what));
        engine.into_iter().chain(others).map(String::from).collect()
    }
}

impl Policy {
    /// As [`ClusterPolicy::drops_from`], for every cluster.
    pub fn drops_from(&self, running: &Self) -> Vec<String> {
        let has_classes =
            |it: &Self| it.weights.is_on() && it.each().any(|policy| !policy.classes.is_empty());
        let has_neighbours = |it: &Self| it.weights.is_on() && !it.neighbours.is_empty();
        let others = [
            (has_classes(running) && !has_classes(self), "drops the backends' weights (`classes`)"),
            (
                has_neighbours(running) && !has_neighbours(self),
                "drops the limits on other units (`neighbours`)",
            ),
            (
                running.metrics.listen.is_some() && self.metrics.listen.is_none(),
                "drops the metrics endpoint (`metrics.listen`)",
            ),
        ];
        let others = others.into_iter().filter(|(is_dropped, _)| *is_dropped);
        self.engine_drops_from(running).into_iter().chain(others.map(|(_, it)| it.into())).collect()
    }

    fn engine_drops_from(&self, running: &Self) -> Vec<String> {
        if !self.has_clusters && !running.has_clusters {
            return self.defaults.drops_from(&running.defaults);
        }
        let dropped = ClusterPolicy::default();
        let of_cluster = |(name, old): &(_, ClusterPolicy)| {
            let losses = self.of(name).unwrap_or(&dropped).drops_from(old);
            losses
                .into_iter()
                .map(|loss| format!("(for the cluster {name}) {loss}"))
                .collect::<Vec<_>>()
        };
        let others = (running.others.is_some() && self.others.is_none())
            .then(|| "drops the clusters that `clusters: all` finds: they go on, unsteered".into());
        let standbys = running.named.iter().filter_map(|(name, old)| {
            let primary = old.engine.standby_of.as_ref()?;
            self.of(name)
                .is_none_or(|new| new.engine.standby_of.is_none())
                .then(|| format!("stops {name}, the standby of {primary}, and its readers with it"))
        });
        let is_plain = |(_, old): &&(_, ClusterPolicy)| old.engine.standby_of.is_none();
        let plain = running.named.iter().filter(is_plain).flat_map(of_cluster);
        plain.chain(standbys).chain(others).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Document, Draft, Facts};
    use super::*;

    fn policy(yaml: &str) -> Policy {
        let facts = Facts::default();
        let mut draft = Draft::new(&facts);
        draft.merge(&Document::parse("policy.yaml", yaml).unwrap()).unwrap();
        draft.finish().unwrap()
    }

    #[test]
    fn what_goes_is_named_and_what_stays_or_comes_is_not() {
        let (bare, full) = (
            policy("version: 1"),
            policy(
                "{engine: {mode: attach}, metrics: {listen: 9477},
                  pools: {pooler: {port: 6432}, rules: [{database: shop, node: 0}]}}",
            ),
        );
        let drops = bare.drops_from(&full);
        assert_eq!(drops.len(), 4);
        for (said, what) in drops.iter().zip(["attached engine", "poolers", "rules", "metrics"]) {
            assert!(said.contains(what), "{said}");
        }
        assert!(full.drops_from(&full).is_empty() && full.drops_from(&bare).is_empty());
    }
}
