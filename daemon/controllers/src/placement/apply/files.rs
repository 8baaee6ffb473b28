//! Bringing a tenant's cached file pages after it. Each buffer miss copies a whole block from them.

use std::collections::VecDeque;

use numasteer_linux::Result;
use numasteer_linux::steering::file_pages::FileSlice;
use numasteer_linux::steering::maps::base_page_size;
use numasteer_model::Pid;

use super::batch::Batch;
use crate::placement::reconcile::files::{Files, Slice};

/// A relation that is dropped or cut short meanwhile is done with.
pub fn work(batch: &mut Batch, files: &mut Files, postmaster: Pid) {
    while batch.has_time()
        && let Some(slice) = files.next_slice(base_page_size())
    {
        let left = bring(batch, &slice, postmaster)
            .inspect_err(|why| log::debug!("the cached pages of a file stay: {why}"));
        match left {
            Ok(Some(0)) => files.slice_is_done(slice.relation),
            Ok(Some(_)) => return,
            Ok(None) | Err(_) => files.relation_is_done(slice.relation),
        }
    }
}

/// Returns how many pages the batch had no time for, or `None` past the relation's end.
fn bring(batch: &mut Batch, slice: &Slice, postmaster: Pid) -> Result<Option<usize>> {
    let Some(file) = FileSlice::open(postmaster, &slice.path, slice.pages.clone())? else {
        return Ok(None);
    };
    let astray = file.astray(slice.home)?.into_iter();
    let mut queue: VecDeque<_> = astray.map(|page| (page, slice.home)).collect();
    let wanted = queue.len();
    let refused = batch.run(&mut queue, base_page_size(), |moves| file.migrate(moves))?;
    // The next batch would begin with the same pages, so a slice that only refuses is passed over.
    let only_refuses = refused > 0 && refused as usize == wanted - queue.len();
    Ok(Some(if only_refuses { 0 } else { queue.len() }))
}
