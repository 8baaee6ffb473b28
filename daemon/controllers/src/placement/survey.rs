//! Finding what a forecast needs beside observations.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use numasteer_linux::steering::affinity;
use numasteer_linux::steering::maps::{Segment, base_page_size};
use numasteer_model::placement::{Buffer, claim};
use numasteer_model::recording::{Crowded, Holding, Page, Survey, Topic};
use numasteer_postgres::buffers::BufferMap;
use numasteer_postgres::sql::Endpoint;
use numasteer_postgres::{activity, catalog};

use super::apply::pages::{BUFFERS_A_PAGE, Pages};
use super::observe::Draws;
use super::observe::touches::SegmentMap;
use crate::clusters::cluster::Cluster;

/// How many runs, and the pages in each.
const SMALL_PAGES: (u64, u64) = (128, 32);
const HUGE_PAGES: (u64, u64) = (64, 8);

pub fn take(cluster: &Cluster, topic: Topic) -> Result<Survey> {
    let server = cluster.engine.get().server.context("it is not running")?;
    let endpoint = server.endpoint().with_role(cluster.policy.get().engine.sql_user.as_deref());
    Ok(match topic {
        Topic::Pages => Survey::Pages(pages(Segment::find(server.pid)?, &endpoint)?),
        Topic::Queries => {
            let found = Crowded::find(
                &activity::study(endpoint, server.pid)?,
                affinity::get(server.pid)?.len(),
            );
            let (has_weights, classes) = (
                cluster.status.with(|it| it.weights.by.is_some()),
                cluster.policy.get().classes.clone(),
            );
            Survey::Queries(found.filter(|it| !(has_weights && it.is_relieved_by(&classes))))
        }
    })
}

fn pages(segment: Segment, endpoint: &Endpoint) -> Result<Vec<Vec<Page>>> {
    let layout = catalog::segment_layout(&mut endpoint.connect_briefly()?)?;
    let buffers = BufferMap::new(&layout, &segment)?;
    let map = SegmentMap::Buffers { layout, buffers: buffers.clone() };
    let pages = Pages { size: segment.moving_size().unwrap_or(segment.page_size), segment };

    let (parts, length) = if pages.size == base_page_size() { SMALL_PAGES } else { HUGE_PAGES };
    let count = pages.geometry().pages();
    let (runs, mut draws) = (count.div_ceil(length), Draws::default());
    let runs_a_part = runs.div_ceil(parts);
    let chosen = (0..parts).map(|part| part * runs_a_part + draws.below(runs_a_part));
    let look_at = |run: u64| {
        let run = run * length..count.min((run + 1) * length);
        let nodes = pages.nodes(run.clone(), &map)?;
        let page = |(number, node): (u64, _)| {
            let offsets = number * pages.size.0..(number + 1) * pages.size.0;
            Ok(Page { node, holds: holdings(&offsets, &buffers, &pages.segment)? })
        };
        run.zip(nodes).map(page).collect()
    };
    chosen.filter(|&run| run < runs).map(look_at).collect()
}

fn holdings(page: &Range<u64>, map: &BufferMap, segment: &Segment) -> Result<Vec<Holding>> {
    let stride = ((page.end - page.start) / map.block_size()).div_ceil(BUFFERS_A_PAGE).max(1);
    let indexes: Vec<u64> = map.buffers_in(page).step_by(stride as usize).collect();
    let mut claims = BTreeMap::new();
    for (&index, buffer) in indexes.iter().zip(map.read(segment, &indexes)?) {
        if let Some(Buffer { relation, in_use }) = buffer {
            *claims.entry((relation, in_use)).or_default() +=
                claim(&map.offsets_of(index), page) as u32;
        }
    }
    let holding = |((relation, in_use), claim)| Holding { relation, in_use, claim };
    Ok(claims.into_iter().map(holding).collect())
}
