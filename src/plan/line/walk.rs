//! Goes down the line in the order of service, and can pass over a whole lane of the tail.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, btree_set};

use super::{Line, Waiter};
use crate::model::rank::Rank;

const FRONT: usize = 0;

pub struct Walk<'a> {
    line: &'a Line,
    lanes: Vec<btree_set::Iter<'a, Rank>>,
    heads: BinaryHeap<Reverse<(&'a Rank, usize)>>,
    /// The lane of the last waiter, whose next one is yet to be looked at.
    last: Option<usize>,
}

impl Line {
    pub fn walk(&self) -> Walk<'_> {
        let mut lanes: Vec<_> = [&self.front].into_iter().chain(self.tail.values()).map(|lane| lane.iter()).collect();
        let heads = lanes.iter_mut().enumerate().filter_map(|(at, lane)| Some(Reverse((lane.next()?, at)))).collect();
        Walk { line: self, lanes, heads, last: None }
    }
}

impl Walk<'_> {
    /// If the last waiter is in the tail, leaves out the rest of its shape there.
    pub fn skip_its_like(&mut self) {
        self.last.take_if(|lane| *lane != FRONT);
    }
}

impl<'a> Iterator for Walk<'a> {
    type Item = (&'a Rank, &'a Waiter);

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(lane) = self.last.take() {
            self.heads.extend(self.lanes[lane].next().map(|rank| Reverse((rank, lane))));
        }
        let Reverse((rank, lane)) = self.heads.pop()?;
        self.last = Some(lane);
        self.line.entry(rank)
    }
}
