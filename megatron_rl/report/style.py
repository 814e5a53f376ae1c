"""The page's style sheet. The classes c0 to c12 are the colours of curves and phases."""

STYLE = """
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2330; --soft: #5b6575; --rule: #e1e4ea;
  --fault: #c42b2b }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151b; --card: #1b2029; --ink: #e6e9ef; --soft: #9ba5b5; --rule: #303846; --fault: #ff7b72 } }
.c0 { color: #2f7ed8 } .c1 { color: #e8862a } .c2 { color: #2ba272 } .c3 { color: #8f63d2 } .c4 { color: #d9485f }
.c5 { color: #5cc8dd } .c6 { color: #e6c229 } .c7 { color: #4d5fa8 } .c8 { color: #e79ac8 } .c9 { color: #99623a }
.c10 { color: #7fa8e0 } .c11 { color: #9aa1ad } .c12 { color: #8c1d40 }

* { box-sizing: border-box }
body { max-width: 1320px; margin: 0 auto; padding: 24px clamp(10px, 3vw, 28px) 48px; background: var(--page);
  color: var(--ink); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 26px } h2 { margin: 32px 0 0; font-size: 19px } h3 { margin: 0; font-size: 15px }
h4 { margin: 10px 0 3px; font-size: 12px; color: var(--soft) }
p { margin: 4px 0 12px; color: var(--soft) } .fault { margin: 4px 0; color: var(--fault) }
figure, table, details { margin: 0; min-width: 0; background: var(--card); border: 1px solid var(--rule);
  border-radius: 8px }

.charts { display: flex; flex-wrap: wrap; gap: 12px } .charts figure { flex: 1 1 360px }
figure { display: flex; flex-direction: column; padding: 12px 14px } figure p { font-size: 13px }
figcaption { font-weight: 600 }
.legend { display: flex; flex-wrap: wrap; gap: 0 16px; margin: 2px 0 0; padding: 0; list-style: none; font-size: 13px;
  color: var(--soft) }
.legend b { color: var(--ink); font-weight: 600 }
.swatch { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px;
  background: currentColor }
.plot { position: relative; flex: 1; min-height: 170px; margin: 16px 10px 22px 48px } .tall .plot { min-height: 240px }
svg, .tips { position: absolute; inset: 0; width: 100%; height: 100%; overflow: visible }
svg * { vector-effect: non-scaling-stroke }
.grid { stroke: var(--rule) } .band { fill: currentColor; opacity: .2 }
.broken { stroke: var(--fault); stroke-width: 2 }
.bars { fill: currentColor; shape-rendering: crispEdges }
.line, .dots { fill: none; stroke: currentColor; stroke-width: 1.75; stroke-linejoin: round; stroke-linecap: round }
.dots { stroke-width: 6 }
.plot span { position: absolute; font-size: 12px; color: var(--soft); white-space: nowrap }
.y { right: calc(100% + 6px); transform: translateY(-50%) } .x { top: calc(100% + 5px); transform: translateX(-50%) }
.change { top: 0; bottom: 0; padding-left: 4px; border-left: 1px dashed var(--soft) }
.tips { display: flex } .tips i { flex: 1 } .tips [data-tip]:hover { background: #8884 }
.tips [data-tip]:hover::after { content: attr(data-tip); position: absolute; z-index: 1; top: calc(100% + 24px);
  left: 0; max-width: 100%; padding: 6px 10px; border-radius: 6px; background: var(--ink); color: var(--card);
  font: 13px/1.4 system-ui, sans-serif; white-space: pre-wrap; pointer-events: none }

.time { display: grid; gap: 12px; margin-bottom: 12px }
@media (min-width: 900px) { .time { grid-template-columns: 1fr auto } }
table { border-spacing: 0; padding: 8px 6px; font-size: 13px; font-variant-numeric: tabular-nums; align-self: start;
  overflow-wrap: normal }
th, td { padding: 4px clamp(4px, 1vw, 10px); text-align: right; font-weight: 400 } td { white-space: nowrap }
th:first-child { text-align: left } thead th { color: var(--soft) }
@media (max-width: 480px) { tr > :nth-child(3) { display: none } }
tfoot th, tfoot td { border-top: 1px solid var(--rule); font-weight: 600 }

details { margin-bottom: 6px } summary { padding: 8px 14px; cursor: pointer }
summary span { margin-left: 8px; color: var(--soft) }
.pair { display: grid; gap: 20px; padding: 4px 14px 14px;
  grid-template-columns: repeat(auto-fit, minmax(min(100%, 360px), 1fr)) }
article p { margin: 0; font-size: 13px }
pre { max-height: 14em; min-height: 2.6em; margin: 0; padding: 8px 10px; overflow-y: auto; border-radius: 6px;
  background: var(--page); font: 13px/1.4 ui-monospace, monospace; white-space: pre-wrap }
.response { max-height: 36em }
mark { display: block; margin: 8px 0; background: var(--rule); color: var(--ink); text-align: center }
"""
