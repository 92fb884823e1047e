"""The page's style. Kinds of page differ in pattern as well as in colour."""

STYLE = """
:root { color-scheme: light dark;
  --paper: #f5f6f8; --card: #fff; --ink: #1b1f27; --soft: #59616e; --line: #c9ced7;
  --code: #eef0f4; --cached: #d3e2f7; --new: #ffc861; --shared: #7a3fd0; --link: #1759c2;
  --bad: #c4162a; --bad-fill: #fcd9db; --good: #17693a; --good-fill: #dff2e5; }
@media (prefers-color-scheme: dark) { :root {
  --paper: #101318; --card: #1a1e25; --ink: #e6e9ef; --soft: #9fa8b6; --line: #454d5a;
  --code: #252b35; --cached: #284468; --new: #8f6200; --shared: #c39bff; --link: #86b4ff;
  --bad: #ff7b84; --bad-fill: #55242a; --good: #7fd6a0; --good-fill: #1b3526; } }
* { box-sizing: border-box; }
body { margin: 0; background: var(--paper); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
main { max-width: 62rem; margin: auto; padding: 1.5rem 1rem 3rem; }
a { color: var(--link); }
h1 { margin: 0; font-size: 1.6rem; }
h2 { margin: 2rem 0 .6rem; font-size: 1.2rem; }
h3 { margin: 0; font-size: 1.05rem; }
h4 { margin: 1.2rem 0 .4rem; font-size: .9rem; }
p, ul, figure, pre { margin: .4rem 0; }
small, figcaption, .facts, .more, .gap, .key { color: var(--soft); font-size: .82rem;
  font-weight: normal; }
article { margin-bottom: 1rem; padding: 1rem 1.2rem; background: var(--card);
  border: 1px solid var(--line); border-radius: 8px; }
code, pre, .page, .slot, .errors, .setting { font-family: ui-monospace, monospace; }
code { font-size: .9em; }
pre { padding: .5rem .7rem; background: var(--code); border-radius: 5px; font-size: .82rem;
  white-space: pre-wrap; }
.command { user-select: all; }
.problem, .advice { padding: .5rem .7rem; border-left: 3px solid var(--bad);
  background: var(--code); white-space: pre-wrap; }
.lead { margin: .7rem 0; font-size: 1.1rem; }
.evidence { padding-left: 1.2rem; }
.index, .key, .setting { padding: 0; list-style: none; }
.index, .key { display: flex; flex-wrap: wrap; gap: .3rem 1.2rem; }
.setting { font-size: .82rem; }
.number { margin-right: .5rem; color: var(--soft); }
.badge { padding: .05rem .5rem; border-radius: 1rem; font-size: .78rem; font-weight: 600;
  white-space: nowrap; }
.bad { color: var(--bad); background: var(--bad-fill); }
.good { color: var(--good); background: var(--good-fill); }
.idle { color: var(--soft); background: var(--code); }

.step { margin: .5rem 0; padding-left: .7rem; border-left: 3px solid var(--line); }
.failing { border-color: var(--bad); }
.step-name { margin: 0; font-size: .9rem; }
.row { display: grid; grid-template-columns: 13.5rem minmax(0, 1fr); align-items: center;
  gap: 0 .6rem; padding: .2rem 0; }
.row-name { font-size: .85rem; line-height: 1.3; }
.row-name small { display: block; }
.pages { display: flex; flex-wrap: wrap; align-items: center; gap: 6px; padding: 4px; }
.page, .slot { min-width: 2.9rem; padding: .2rem .3rem; border: 1px solid var(--line);
  border-radius: 3px; font-size: .8rem; text-align: center; white-space: nowrap; }
.page.own, .page.shared { background: linear-gradient(90deg, var(--cached) var(--c),
  var(--new) 0 var(--u), transparent 0); }
.slot { min-width: 2.5rem; line-height: 1.25; }
.slot small { display: block; color: inherit; font-size: .68rem; opacity: .8; }
.cached { background: var(--cached); }
.new { background: var(--new); }
.shared, .swatch.shared { border: 3px double var(--shared); }
.evicted { color: var(--soft);
  background: repeating-linear-gradient(135deg, var(--line) 0 1px, transparent 1px 5px); }
.scratch, .swatch.scratch { border: 2px dotted var(--soft); }
.marked { outline: 2px solid var(--bad); outline-offset: 1px; font-weight: 700; }
.gap { padding: 0 .2rem; white-space: nowrap; }
.gap::before, .gap::after { content: " … "; }
:where(.swatch) { display: inline-block; width: 1.3rem; height: .85rem; margin-right: .4rem;
  border: 1px solid var(--line); border-radius: 2px; vertical-align: -1px; }

.scroll { overflow-x: auto; }
.errors { border-spacing: 4px; font-size: .78rem; white-space: nowrap; }
.errors th { color: var(--soft); font-weight: normal; }
.errors th:first-child { padding-right: .3rem; text-align: right; }
.errors td { min-width: 2.7rem; padding: .2rem .3rem; border-radius: 3px; text-align: center; }
.right, .unjudged { color: var(--soft); background: var(--code); }
.wrong { background: var(--bad-fill); font-weight: 700; }
.far { color: var(--card); background: var(--bad); font-weight: 700; }
.folded { font-style: italic; }
.mask { border-spacing: 2px; font-size: .72rem; line-height: 1; white-space: nowrap; }
.mask th { padding-right: .3rem; color: var(--soft); font-weight: normal; text-align: right; }
.mask td { min-width: .9rem; height: .9rem; border: 1px solid var(--line); }
.seen { background: var(--link); }

.tallies { display: grid; gap: 0 2.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); }
.tally { width: 100%; border-collapse: collapse; font-size: .85rem; }
.tally td { padding: .1rem 0; vertical-align: middle; }
.tally .bar { width: 35%; }
.bar i { display: block; min-width: 2px; height: .6rem; background: var(--link); }
.count { width: 3.5rem; text-align: right; white-space: nowrap; }
@media (max-width: 40rem) {
  main { padding: 1rem .5rem; }
  article { padding: .8rem .7rem; }
  .row { grid-template-columns: minmax(0, 1fr); }
  .row-name small { display: inline; }
}
"""
