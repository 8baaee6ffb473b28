//! The host's settings: plan, apply, verify, watch and roll back.

use std::path::Path;

use numasteer_linux::tuning::{Root, TuningError, pool};
use numasteer_model::host::hugepages::{self, total};
use numasteer_model::host::knob::{Knob, ONE_WAY};
use numasteer_model::host::report::{Effect, Row, Verdict, Watch};
use numasteer_model::host::{ApplyReport, Plan, RollbackReport, Verification};
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::status::{Drift, EngineNeeds};

use super::apply::Apply;
use super::files;
use super::journal::Store;
use super::rivals::Rivals;
use super::rollback::{self, PoolUser};
use super::survey::HostReading;

/// `needs` matters only where `policy.host.depends_on_engine()`; otherwise its default will do.
#[derive(Clone, Debug)]
pub struct Tuner {
    root: Root,
    store: Store,
}

impl Tuner {
    /// Touches nothing. The undo journal is kept in `state_dir`.
    pub fn new(root: Root, state_dir: impl AsRef<Path>) -> Self {
        Self { store: Store::new(&root, state_dir.as_ref()), root }
    }

    /// Changes nothing, and needs no root. Fails on a policy that this host can never satisfy.
    pub fn plan(&self, policy: &ClusterPolicy, needs: &EngineNeeds) -> Result<Plan, TuningError> {
        let survey = HostReading::take(&self.root, policy, needs, &self.store.peek())?;
        let settings = survey.knobs.iter().map(Knob::row);
        let rows = survey.dropped_rows().into_iter().chain(settings).chain(survey.pool_rows());
        let rivals = Rivals::find(&self.root);
        let rows = rows.map(|row| rivals.named_in(row));
        let mut plan = Plan::new(policy, &survey.layout, rows.collect());
        if let Some(numad) = rivals.programs.get("numad") {
            plan.warnings
                .push(format!("{numad}: it moves the same processes and pages; turn it off"));
        }
        let one_way = survey.knobs.iter().filter(|knob| knob.cannot_be_undone());
        plan.warnings.extend(one_way.map(|knob| format!("{}: {ONE_WAY}", knob.key)));
        plan.hugepages = survey.resize().map(|resize| resize.summary());
        plan.while_steering =
            crate::packets::planned(&self.root, policy, &survey.layout, &survey.topology);
        plan.refusals = survey.refusals;
        plan.refusals.extend(self.store.damage());
        Ok(plan)
    }

    /// Brings the host to the policy, or on a failure leaves it as it was. What an earlier
    /// policy set and this one does not mention goes back to its original. It waits for any
    /// other apply or rollback, and growing a large pool can take minutes.
    pub fn apply(
        &self,
        policy: &ClusterPolicy,
        needs: &EngineNeeds,
    ) -> Result<ApplyReport, TuningError> {
        if self.root.is_live() {
            crate::packets::hand_over(&self.root, &policy.host, self.store.dir())?;
        }
        if !self.store.exists().unwrap_or(false) {
            // With nothing to write or to undo there is no need of a state directory.
            let survey = HostReading::take(&self.root, policy, needs, &Default::default())?;
            let mut rows = survey.knobs.iter().map(Knob::row).chain(survey.pool_rows());
            let writes = rows.any(|row| matches!(row.effect, Effect::Live | Effect::NeedsRestart));
            if !writes && survey.refusals.is_empty() && !self.store.exists().unwrap_or(false) {
                return Ok(survey.conclude(ApplyReport::default(), &survey.knobs));
            }
        }
        Apply::new(&self.root, policy, needs, None, self.store.lock()?).run()
    }

    /// One row for each key. Changes nothing.
    pub fn verify(
        &self,
        policy: &ClusterPolicy,
        needs: &EngineNeeds,
    ) -> Result<Verification, TuningError> {
        let journal = self.store.peek();
        let survey = HostReading::take(&self.root, policy, needs, &journal)?;
        let rivals = Rivals::find(&self.root);
        let setting = |knob: &Knob| {
            let mut row = rivals.named_in(knob.row());
            let verdict = row.verdict();
            if verdict == Verdict::Differs
                && journal.entry(&knob.path).is_some_and(|entry| {
                    !entry.pending && knob.wanted.is_met_by(&entry.written.value)
                })
            {
                row.note = Some("something else changed it after numasteer did".into());
            }
            row.checked(verdict)
        };
        let has_only_moved = survey.resize().is_some_and(|resize| {
            total(&resize.current) == total(&resize.wanted)
                && journal.pool(resize.page_size).is_some()
        });
        let pool = |row: Row| match row.verdict() {
            Verdict::Differs if has_only_moved => row
                .because(Effect::Unchanged, "pages have moved between nodes; the total is right")
                .checked(Verdict::Ok),
            verdict => rivals.named_in(row).checked(verdict),
        };
        let rows = survey.knobs.iter().map(setting).chain(survey.pool_rows().into_iter().map(pool));
        Ok(Verification::new(rows.collect()))
    }

    /// Restores every original, except where somebody else has changed a setting since.
    /// What the kernel refuses is in the report's `failed`, and stays in the journal.
    /// Of a damaged journal it restores what can be read, and reports the rest as failed.
    /// A huge page pool that one of `users` needs is left alone, and stays in the journal too.
    pub fn rollback(&self, users: &[PoolUser]) -> Result<RollbackReport, TuningError> {
        if !self.store.is_in_use()? {
            return Ok(RollbackReport::default());
        }
        Ok(rollback::run(&self.root, self.store.lock_salvaging()?, users)?)
    }

    /// What has changed since `applied`. It only reads the files that the apply confirmed.
    pub fn drift(&self, applied: &ApplyReport) -> Vec<Drift> {
        let drifted = |watch: &Watch| match watch {
            Watch::File { key, path, wanted } => {
                // A file that went with its CPU or device has not drifted.
                let current =
                    files::value(&self.root, path).ok().filter(|now| !wanted.is_met_by(now))?;
                Some(Drift { key: key.clone(), current: Some(current), wanted: wanted.to_string() })
            }
            Watch::Pool { page_size, pages } => {
                let current = total(&pool::read(&self.root, *page_size).pages);
                (current < *pages).then(|| Drift {
                    key: hugepages::key(*page_size),
                    current: Some(current.to_string()),
                    wanted: pages.to_string(),
                })
            }
        };
        applied.watched.iter().filter_map(drifted).collect()
    }

    /// An apply of only these keys, as [`Self::drift`] names them and
    /// `numasteer_model::host::drift::BackOff` lets them through.
    pub fn correct(
        &self,
        policy: &ClusterPolicy,
        needs: &EngineNeeds,
        keys: &[String],
    ) -> Result<ApplyReport, TuningError> {
        Apply::new(&self.root, policy, needs, Some(keys), self.store.lock()?).run()
    }
}
