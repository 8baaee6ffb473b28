//! What an old or pared-down kernel keeps numasteer from doing.

use super::finding::Outcome;
use super::finding::Severity::Advice;

/// Each is found by trying it, since distributions add features to old versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    CgroupV2,
    PidfdGetfd,
    Schedstat,
    PerfEvents,
}

impl Feature {
    fn without_it(self) -> &'static str {
        match self {
            Self::CgroupV2 => {
                "no cgroup v2: a launched server's pools are CPU masks and not cpusets, and \
                 neighbours get a weight but no nodes"
            }
            Self::PidfdGetfd => "no pidfd_getfd: `pools.clients` finds no client",
            Self::Schedstat => "no /proc/PID/schedstat: the time waiting for a CPU is unavailable",
            Self::PerfEvents => {
                "no perf events: the remote share is unavailable, and nothing adapts"
            }
        }
    }
}

pub(super) fn features(missing: &[Feature]) -> Outcome {
    if missing.is_empty() {
        return Outcome::Passed;
    }
    let effects: Vec<&str> = missing.iter().map(|feature| feature.without_it()).collect();
    let remedy = match missing {
        [Feature::CgroupV2] => "If you need that, boot with systemd.unified_cgroup_hierarchy=1.",
        _ if missing.contains(&Feature::CgroupV2) => {
            "If you need those, boot a newer kernel, with systemd.unified_cgroup_hierarchy=1."
        }
        _ => "If you need those, boot a newer kernel.",
    };
    Advice.found(
        "This kernel lacks features that numasteer uses; the rest works.",
        effects.join("; "),
        remedy,
    )
}

#[cfg(test)]
mod tests {
    use super::super::Review;
    use super::*;

    #[test]
    fn each_missing_feature_is_named_with_what_it_costs() {
        let mut review = Review::default();
        review.add_kernel(&[]);
        assert_eq!(review.passed, ["kernel_features"]);
        review.add_kernel(&[Feature::CgroupV2, Feature::PidfdGetfd]);
        let [finding] = &review.findings[..] else { panic!("{review:?}") };
        assert!(
            finding.evidence.contains("no nodes") && finding.evidence.contains("pools.clients")
        );
        assert!(finding.remedy.contains("unified_cgroup_hierarchy"));
    }
}
