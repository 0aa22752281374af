//! The arithmetic for a few experts that are in hand together.

use core::ops::Range;

use pi2_kernels::{Input, InputGroup, Matrix, Output};

use super::bank::{MatrixBank, Paged};
use crate::error::Error;
use crate::ffn::call::Operand;
use crate::ffn::feed::NOT_LENT;
use crate::ffn::job::Job;
use crate::ffn::routing::Routed;
use crate::memory::{Arena, Slab};
use crate::workers::matmul::Shares;
use crate::workers::{Inline, Workers, for_each, try_for_each};

/// A wave has up to this many experts, and this many routes unless its one expert has more. Its
/// values then stay in the processor's cache.
const EXPERTS: usize = 16;
const ROUTES: usize = 256;
/// Rows whose products lie together, token after token. So any run of strips is one slice, which a
/// worker can be given.
const STRIP: usize = 64;
/// The activations that are quantised together.
const GROUP: usize = 256;
/// Fewer values than this are not worth a broadcast.
const SHARED_VALUES: usize = 16 << 10;

/// The largest of each, among a model's banks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sizes {
    experts: usize,
    input: usize,
    hidden: usize,
    /// The products that are held for one route.
    values: usize,
}

impl Sizes {
    /// Counts the bank at position `expert` of its layer.
    pub fn add(&mut self, bank: &MatrixBank, expert: usize) {
        let rows = bank.matrices.iter().map(|it| it.rows);
        let (values, hidden) = match bank.activation {
            Some(_) => (rows.sum(), bank.neurons()),
            None => (rows.max().unwrap_or(0), 0),
        };
        self.experts = self.experts.max(expert + 1);
        self.input = bank.matrices.iter().map(Paged::width).fold(self.input, usize::max);
        (self.values, self.hidden) = (self.values.max(values), self.hidden.max(hidden));
    }

    /// The widest input of any matrix.
    pub fn input(&self) -> usize {
        self.input
    }
}

/// A unit of one of a wave's matrices.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    member: usize,
    pub matrix: usize,
    pub index: usize,
}

/// An expert in a wave.
struct Member {
    expert: usize,
    /// Its part of the wave's routes.
    routes: Range<usize>,
    /// The units of its gate and up that are still to be computed.
    gate_up_left: usize,
    activated: bool,
}

pub(super) struct Wave {
    sizes: Sizes,
    members: heapless::Vec<Member, EXPERTS>,
    routes: Slab<Routed>,
    /// Each member has a part of these three, in proportion to its routes.
    inputs: Slab<InputGroup>,
    hidden: Slab<InputGroup>,
    values: Slab<f32>,
}

/// One matrix's products for a member's routes: unit by unit, strip by strip, then token by token.
#[derive(Clone, Copy)]
struct Products<'a> {
    values: &'a [f32],
    matrix: &'a Paged,
    tokens: usize,
}

impl<'a> Products<'a> {
    /// The products of some `rows` for one token, as runs with their place among those rows.
    fn runs(self, token: usize, rows: Range<usize>) -> impl Iterator<Item = (usize, &'a [f32])> {
        let (mut row, unit_rows) = (rows.start, self.matrix.unit_rows);
        core::iter::from_fn(move || {
            let (at, left) = (row, rows.end.checked_sub(row).filter(|&left| left > 0)?);
            let run = if self.tokens == 1 {
                &self.values[at..rows.end]
            } else {
                let within = at % unit_rows % STRIP;
                let len = STRIP.min(unit_rows - (at - within) % unit_rows);
                let strip = &self.values[(at - within) * self.tokens + token * len..][..len];
                &strip[within..len.min(within + left)]
            };
            row += run.len();
            Some((at - rows.start, run))
        })
    }

    fn copy(self, token: usize, first: usize, out: &mut [f32]) {
        for (at, run) in self.runs(token, first..first + out.len()) {
            out[at..][..run.len()].copy_from_slice(run);
        }
    }
}

impl Member {
    fn bank<'a>(&self, job: &Job<'a>) -> &'a MatrixBank {
        &job.matrices[self.expert]
    }

    /// The matrices that the call multiplies by.
    fn matrices(&self, job: &Job) -> Range<usize> {
        job.product.map_or(0..self.bank(job).matrices.len(), |(matrix, _)| matrix..matrix + 1)
    }

    fn is_down(&self, job: &Job, matrix: usize) -> bool {
        job.product.is_none() && matrix + 1 == self.bank(job).matrices.len()
    }

    /// Where the products of `matrix` begin among the wave's.
    fn values(&self, job: &Job, sizes: &Sizes, matrix: usize) -> usize {
        let before = &self.bank(job).matrices[self.matrices(job).start..matrix];
        let rows: usize = before.iter().map(|it| it.rows).sum();
        self.routes.start * sizes.values + self.routes.len() * rows
    }

    fn products<'a>(
        &self,
        job: &Job<'a>,
        (sizes, values): (&Sizes, &'a [f32]),
        matrix: usize,
    ) -> Products<'a> {
        let values = &values[self.values(job, sizes, matrix)..];
        Products { values, matrix: &self.bank(job).matrices[matrix], tokens: self.routes.len() }
    }

    /// Its part of a buffer that has room for `widest` activations for each route.
    fn groups(&self, widest: usize, width: usize) -> Range<usize> {
        let start = InputGroup::needed(self.routes.start, widest);
        start..start + InputGroup::needed(self.routes.len(), width)
    }
}

impl Wave {
    pub fn carve(arena: &mut Arena, sizes: &Sizes, max_batch: usize) -> Self {
        let all = max_batch.saturating_mul(sizes.experts.min(EXPERTS));
        let routes = all.min(ROUTES.max(max_batch));
        let gathered = if sizes.experts > 1 { routes } else { 0 };
        Self {
            sizes: *sizes,
            members: heapless::Vec::new(),
            routes: arena.filled(routes as u64, Routed::default),
            inputs: arena.plain(InputGroup::needed(gathered, sizes.input) as u64),
            hidden: arena.plain(InputGroup::needed(routes, sizes.hidden) as u64),
            values: arena.plain((routes as u64).saturating_mul(sizes.values as u64)),
        }
    }

    pub fn clear(&mut self) {
        self.members.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn bank<'a>(&self, job: &Job<'a>, unit: Unit) -> &'a MatrixBank {
        self.members[unit.member].bank(job)
    }

    /// Takes the experts in use from `first` on, as many as fit, and returns the first that is left.
    pub fn fill(&mut self, job: &Job, first: usize) -> Result<usize, Error> {
        let (mut taken, mut expert) = (0, first);
        while expert < job.matrices.len() && !self.members.is_full() {
            let routed = job.routing.routed(expert);
            let routes = taken..taken + routed.clone().count();
            if taken > 0 && routes.end > self.routes.len().min(ROUTES) {
                break;
            }
            if !routes.is_empty() {
                self.routes[routes.clone()].iter_mut().zip(routed).for_each(|(to, it)| *to = it);
                let bank = &job.matrices[expert];
                let gate_up_left = bank.units() - bank.matrices.last().map_or(0, Paged::units);
                taken = routes.end;
                self.members.extend([Member { expert, routes, gate_up_left, activated: false }]);
            }
            expert += 1;
        }
        self.gather(job).map(|()| expert)
    }

    /// Brings each member's inputs together, where the call's own cannot serve.
    fn gather(&mut self, job: &Job) -> Result<(), Error> {
        let per_route = matches!(job.product, Some((_, Operand::PerRoute)));
        if job.width == 0 || !job.routing.has_routes() {
            return Ok(());
        }
        let (stride, routes) = (InputGroup::needed(1, job.width), &self.routes);
        let mut inputs = Cutter::new(&mut self.inputs);
        let members = self.members.iter().filter(|it| per_route || it.routes.len() > 1);
        let count: usize = members.clone().map(|it| it.routes.len()).sum();
        let rows = members.flat_map(|it| {
            let groups = inputs.cut(it.groups(self.sizes.input, job.width));
            routes[it.routes.clone()].chunks(16).zip(groups.chunks_mut(16 * stride))
        });
        try_for_each(workers_for(job, count * job.width), rows, |(routes, groups)| {
            for (routed, groups) in routes.iter().zip(groups.chunks_mut(stride)) {
                if per_route {
                    let x = &job.x[routed.route * job.width..][..job.width];
                    job.config.kernels.quantize(x, job.width, groups)?;
                } else {
                    groups.copy_from_slice(&job.groups[routed.token * stride..][..stride]);
                }
            }
            Ok(())
        })
    }

    pub fn first_unit(&self, job: &Job) -> Option<Unit> {
        self.start_of(job, 0)
    }

    fn start_of(&self, job: &Job, member: usize) -> Option<Unit> {
        Some(Unit { member, matrix: self.members.get(member)?.matrices(job).start, index: 0 })
    }

    pub fn unit_after(&self, job: &Job, unit: Unit) -> Option<Unit> {
        let member = &self.members[unit.member];
        if unit.index + 1 < member.bank(job).matrices[unit.matrix].units() {
            Some(Unit { index: unit.index + 1, ..unit })
        } else if unit.matrix + 1 < member.matrices(job).end {
            Some(Unit { matrix: unit.matrix + 1, index: 0, ..unit })
        } else {
            self.start_of(job, unit.member + 1)
        }
    }

    pub fn has_input(&self, job: &Job, unit: Unit) -> bool {
        let member = &self.members[unit.member];
        member.activated || !member.is_down(job, unit.matrix)
    }

    /// Multiplies by some units, which ascend and each have their input, in one broadcast.
    pub fn multiply(
        &mut self,
        job: &Job,
        units: &[(Unit, &[u8])],
        workers: &dyn Workers,
    ) -> Result<(), Error> {
        let (members, sizes) = (&self.members, &self.sizes);
        // One token is limited by RAM, and a few more come free.
        let cost = |unit: &Unit| members[unit.member].routes.len().div_ceil(4);
        let total = units.iter().map(|(unit, bytes)| bytes.len().saturating_mul(cost(unit)));
        let mut shares = Shares::new(workers, total.fold(0, usize::saturating_add));
        let (mut values, mut left) = (Cutter::new(&mut self.values), units.iter());
        let mut rest: Option<(Unit, &[u8], &mut [f32])> = None;
        let tasks = core::iter::from_fn(|| {
            let (unit, bytes, out) = rest.take().or_else(|| {
                let &(unit, bytes) = left.next()?;
                let member = &members[unit.member];
                let len = member.bank(job).matrices[unit.matrix].unit_rows * member.routes.len();
                let start = member.values(job, sizes, unit.matrix) + unit.index * len;
                Some((unit, bytes, values.cut(start..start + len)))
            })?;
            let member = &members[unit.member];
            let strip = STRIP * member.bank(job).matrices[unit.matrix].row_bytes;
            let strips =
                shares.take(strip.saturating_mul(cost(&unit)), bytes.len().div_ceil(strip));
            let (bytes, more_bytes) = bytes.split_at(bytes.len().min(strips * strip));
            let (out, more) = out.split_at_mut(out.len().min(strips * STRIP * member.routes.len()));
            rest = Some((unit, more_bytes, more)).filter(|it| !it.1.is_empty());
            Some((unit, bytes, out))
        });
        let (routes, inputs, hidden) = (&self.routes, &self.inputs, &self.hidden);
        try_for_each(workers, tasks, |(unit, bytes, out)| {
            let member = &members[unit.member];
            let (matrix, routes) =
                (&member.bank(job).matrices[unit.matrix], &routes[member.routes.clone()]);
            let strips = bytes.chunks(STRIP * matrix.row_bytes);
            if let Some((_, Operand::Custom(kernel))) = job.product {
                for (rows, out) in strips.zip(out.chunks_mut(STRIP * routes.len())) {
                    let each = out.chunks_mut(rows.len() / matrix.row_bytes).zip(routes);
                    each.for_each(|(out, routed)| kernel.multiply(rows, routed.route, out));
                }
                return Ok(());
            }
            let (format, kernels) = (matrix.format.ok_or(NOT_LENT)?, job.config.kernels);
            let (width, per_route) =
                (format.width(), matches!(job.product, Some((_, Operand::PerRoute))));
            let x = match routes {
                _ if member.is_down(job, unit.matrix) => {
                    Input::new(&hidden[member.groups(sizes.hidden, width)], width)?
                }
                _ if !job.routing.has_routes() => job.input()?,
                [only] if !per_route => job.input()?.token(only.token).ok_or(NOT_LENT)?,
                _ => Input::new(&inputs[member.groups(sizes.input, width)], width)?,
            };
            if routes.len() == 1 {
                return Ok(kernels.gemv(Matrix::new(format, bytes)?, x, out)?);
            }
            for (rows, out) in strips.zip(out.chunks_mut(STRIP * routes.len())) {
                let rows = Matrix::new(format, rows)?;
                kernels.gemm(rows, x, Output::new(out, rows.rows())?)?;
            }
            Ok::<_, Error>(())
        })?;
        for (unit, _) in units.iter().filter(|_| job.product.is_none()) {
            let member = &mut self.members[unit.member];
            member.gate_up_left -= usize::from(!member.is_down(job, unit.matrix));
        }
        Ok(())
    }

    /// Makes the input of down, for the members whose gate and up have just been completed.
    pub fn activate(&mut self, job: &Job) -> Result<(), Error> {
        let is_due = |it: &Member| job.product.is_none() && it.gate_up_left == 0 && !it.activated;
        let (due, sizes) = (self.members.iter().filter(|it| is_due(it)), &self.sizes);
        let count = due.clone().map(|it| 4 * it.routes.len() * it.bank(job).neurons()).sum();
        let (values, mut hidden) = (&*self.values, Cutter::new(&mut self.hidden));
        // Each task is a few groups, whichever tokens they belong to.
        let tasks = due.flat_map(|member| {
            let groups = hidden.cut(member.groups(sizes.hidden, member.bank(job).neurons()));
            groups.chunks_mut(8).zip((0..).step_by(8)).map(move |it| (member, it))
        });
        try_for_each(workers_for(job, count), tasks, |(member, (groups, first))| {
            let (bank, kernels) = (member.bank(job), job.config.kernels);
            let (activation, stride) =
                (bank.activation.ok_or(NOT_LENT)?, bank.neurons().div_ceil(GROUP));
            let (mut gates, mut ups) = ([0.0; GROUP], [0.0; GROUP]);
            for (group, index) in groups.chunks_mut(1).zip(first..) {
                let (token, neuron) = (index / stride, index % stride * GROUP);
                let len = GROUP.min(bank.neurons() - neuron);
                let (gates, ups) = (&mut gates[..len], &mut ups[..len]);
                member.products(job, (sizes, values), 0).copy(token, neuron, gates);
                let is_gated = bank.matrices.len() == 3;
                if is_gated {
                    member.products(job, (sizes, values), 1).copy(token, neuron, ups);
                }
                kernels.activate(activation, gates, is_gated.then_some(ups))?;
                kernels.quantize(gates, len, group)?;
            }
            Ok::<_, Error>(())
        })?;
        self.members.iter_mut().for_each(|it| it.activated |= is_due(it));
        Ok(())
    }

    /// Adds each route's output to its row of `out`, and ends the wave. Returns the neurons computed.
    pub fn finish(&mut self, job: &Job, out: &mut [f32]) -> u64 {
        let (members, routes, values) = (&self.members, &self.routes, (&self.sizes, &*self.values));
        let outputs = |it: &Member| it.products(job, values, it.matrices(job).end - 1);
        let (Some(first), Some(last)) = (members.first(), members.last()) else { return 0 };
        let width = outputs(first).matrix.rows;
        let workers = workers_for(job, last.routes.end * width);
        let rows = (out.len() / width).div_ceil(2 * workers.count().max(1)).max(1);
        for_each(workers, out.chunks_mut(rows * width).zip((0..).step_by(rows)), |(out, first)| {
            for member in members {
                for (token, routed) in routes[member.routes.clone()].iter().enumerate() {
                    let row = if job.product.is_some() { routed.route } else { routed.token };
                    let out = row.checked_sub(first).and_then(|row| out.chunks_mut(width).nth(row));
                    let Some(out) = out else { continue };
                    for (at, run) in outputs(member).runs(token, 0..width) {
                        out[at..]
                            .iter_mut()
                            .zip(run)
                            .for_each(|(out, it)| *out += routed.weight * it);
                    }
                }
            }
        });
        let neurons = members.iter().map(|it| (it.routes.len() * it.bank(job).neurons()) as u64);
        let neurons = neurons.sum();
        self.clear();
        neurons
    }
}

fn workers_for<'a>(job: &Job<'a>, values: usize) -> &'a dyn Workers {
    if values < SHARED_VALUES { &Inline } else { job.workers }
}

/// Cuts ascending ranges out of a slice.
struct Cutter<'a, T> {
    rest: &'a mut [T],
    at: usize,
}

impl<'a, T> Cutter<'a, T> {
    fn new(all: &'a mut [T]) -> Self {
        Self { rest: all, at: 0 }
    }

    fn cut(&mut self, range: Range<usize>) -> &'a mut [T] {
        let rest = &mut core::mem::take(&mut self.rest)[range.start - self.at..];
        let (part, rest) = rest.split_at_mut(range.len());
        (self.rest, self.at) = (rest, range.end);
        part
    }
}
