//! Choosing the arrangement: which pools are used, the shape on them, and whether pages are spread.

use super::{Allotment, Arrangement, Planner, confines};
use crate::placement::change::{Action, Change, Reason};
use crate::placement::confine::{Confinement, NewPools};
use crate::placement::crossing::{Crossing, pays};
use crate::placement::groups::Group;
use crate::placement::pages::UnownedPages;
use crate::placement::partition::Partitioning;
use crate::placement::situation::Situation;
use crate::placement::with_packets::Following;
use crate::policy::Strategy;
use crate::tunables::TUNABLES;
use crate::{NodeSet, PoolSet};

impl Planner {
    pub(super) fn choose_pools(
        &mut self,
        situation: &Situation,
        allotment: Option<&Allotment>,
        crossing: Option<&Crossing>,
    ) {
        let (setting, active) = (situation.setting, self.arrangement.active.clone());
        let may_narrow = self.guard.allows(situation.now);
        let chosen = if !confines(setting) {
            Some(NewPools { pools: setting.all_pools(), reason: Reason::PolicyPlacesBackends })
        } else if let Some(allotment) = allotment {
            self.confinement = Confinement::default();
            allotment.new_pools.clone()
        } else if let Some(wider) = self.confinement.widen(situation, &self.evidence, &active) {
            Some(wider)
        } else if let Some(wider) = self.widen_for_packets(situation, crossing) {
            Some(wider)
        } else {
            may_narrow
                .then(|| self.confinement.narrow(situation, &self.evidence, &active, crossing))
                .flatten()
        };
        let Some(NewPools { pools, reason }) = chosen.filter(|it| it.pools != *active) else {
            return;
        };
        if active.is_subset(&pools) {
            self.guard.cancel();
            self.changes.push(Change::firm(Action::Widen(pools.clone()), reason.clone()));
        } else if may_narrow {
            self.put_on_trial(situation, Action::Confine(pools.clone()), reason.clone());
        } else {
            return;
        }
        self.arrangement = Arrangement::on(pools, reason);
    }

    /// A confined server's packets may cost more than all that confining saves.
    fn widen_for_packets(
        &mut self,
        situation: &Situation,
        crossing: Option<&Crossing>,
    ) -> Option<NewPools> {
        let (pools, active) = (situation.setting.all_pools(), &self.arrangement.active);
        if situation.setting.placement.strategy != Strategy::Adaptive || **active == pools {
            return None;
        }
        let present =
            |it: &Crossing| it.confined(active).min(it.with_packets(active).unwrap_or(f64::MAX));
        let timing = (situation.now, TUNABLES.packets.change_after);
        let reason = self.widening.start(crossing, &pools, present, timing)?;
        Some(NewPools { pools, reason })
    }

    /// Among leaving backends alone, partitioning and following packets, on the pools in use.
    pub(super) fn choose_shape(
        &mut self,
        situation: &Situation,
        groups: &[Group],
        crossing: Option<&Crossing>,
    ) {
        let (setting, now) = (situation.setting, situation.now);
        let ours_to_choose =
            setting.placement.strategy == Strategy::Adaptive && !setting.directed();
        if !ours_to_choose || self.arrangement.active.len() < 2 {
            self.arrangement.with_packets = false;
            self.following = Following::default();
            return;
        } else if !self.guard.allows(now) {
            return;
        }
        let Arrangement { active, partitioned, with_packets, .. } = self.arrangement.clone();
        let pools = PoolSet::clone(&active);
        let ended = match () {
            () if partitioned => (self.partitioning.stop(situation, &self.evidence, groups))
                .map(|reason| Change::firm(Action::EndPartition(pools.clone()), reason)),
            () if with_packets => (self.following.stop(crossing, &pools, now))
                .map(|reason| Change::firm(Action::LeavePackets(pools.clone()), reason)),
            () => None,
        };
        if let Some(change) = ended {
            self.changes.push(change);
            self.arrangement.partitioned = false;
            self.arrangement.with_packets = false;
            return;
        }

        // Following packets moves no page, so a partition has to be clearly cheaper.
        let beats_packets = |it: &Crossing| {
            it.with_packets(&pools).is_none_or(|lines| pays(it.partitioned(&pools), lines))
        };
        let is_cheapest = crossing.map_or(!with_packets, |it| {
            let follows = with_packets
                || it.with_packets(&pools).is_some_and(|lines| pays(lines, it.as_seen(&pools)));
            if follows { beats_packets(it) } else { it.partitioned(&pools) < it.as_seen(&pools) }
        });
        let after =
            |first| if partitioned || with_packets { TUNABLES.packets.change_after } else { first };
        let timing = (is_cheapest, after(TUNABLES.partitioning.start_after));
        if !partitioned
            && let Some(reason) = self.partitioning.start(situation, &self.evidence, groups, timing)
        {
            self.put_on_trial(situation, Action::Partition(pools), reason.clone());
            self.following = Following::default();
            self.arrangement =
                Arrangement { active, partitioned: true, reason, ..Arrangement::default() };
            return;
        }
        let awaits_partition = !partitioned && self.partitioning.is_near();
        let crossing = crossing.filter(|_| !with_packets && !awaits_partition);
        let present =
            |it: &Crossing| if partitioned { it.partitioned(&pools) } else { it.as_seen(&pools) };
        let timing = (now, after(TUNABLES.packets.start_after));
        if let Some(reason) = self.following.start(crossing, &pools, present, timing) {
            self.put_on_trial(situation, Action::FollowPackets(pools), reason.clone());
            self.partitioning = Partitioning::default();
            self.evidence.members.iter_mut().for_each(|member| member.pool = None);
            self.arrangement =
                Arrangement { active, with_packets: true, reason, ..Arrangement::default() };
        }
    }

    /// The least of the gains, so it gives way to every other change. Its end waits for nothing.
    pub(super) fn choose_staying(&mut self, situation: &Situation, may: bool) {
        let (setting, pools) = (situation.setting, PoolSet::clone(&self.arrangement.active));
        let is_ours = setting.placement.strategy == Strategy::Adaptive && !setting.directed();
        let Arrangement { partitioned, with_packets, stays, .. } = self.arrangement;
        if stays {
            let overruled = (!is_ours).then_some(Reason::PolicyPlacesBackends);
            let ended = overruled.or_else(|| self.staying.stop(situation, &self.evidence, &pools));
            let Some(reason) = ended else { return };
            self.changes.push(Change::firm(Action::LeavePackets(pools), reason));
            self.arrangement.stays = false;
            return;
        }
        let may = may
            && is_ours
            && pools.len() == setting.pools.len()
            && pools.len() > 1
            && !(partitioned || with_packets || self.partitioning.is_near())
            && self.guard.allows(situation.now);
        if let Some(reason) = self.staying.start(situation, &self.evidence, &pools, may) {
            self.put_on_trial(situation, Action::FollowPackets(pools), reason);
            self.arrangement.stays = true;
        }
    }

    pub(super) fn choose_spreading(&mut self, situation: &Situation, awaits_pools: bool) {
        let may = self.homeless(situation.setting) != UnownedPages::EvenOut
            && self.guard.allows(situation.now)
            && !(awaits_pools || self.confinement.is_near())
            && !self.following.is_near()
            && (self.arrangement.partitioned || !self.partitioning.is_near());
        let (pages, demand) = (self.homes.plan(), self.evidence.demand());
        let demand = demand + situation.cluster.transient_load;
        let Some(reason) = self.spreading.start(situation, pages, demand, may) else { return };
        let action = Action::Interleave(NodeSet::clone(&pages.spread));
        self.put_on_trial(situation, action, reason.clone());
        self.arrangement.spreads = true;
        if !self.arrangement.partitioned && !self.arrangement.with_packets {
            self.arrangement.reason = reason;
        }
    }
}
