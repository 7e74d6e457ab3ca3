"""Each mixer as its paper writes it, token by token, for one document [length, dim]."""

import torch
import torch.nn.functional as F


def _convolved(conv, x):
    if conv.size is None:
        return x
    padded = F.pad(x.T, (conv.size - 1, 0))
    return F.silu(F.conv1d(padded, conv.weight, conv.bias, groups=x.shape[1]).T)


def _linear(matrix, x):
    return F.linear(x, matrix.weight, matrix.bias)


def _rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def gated_deltanet(m, x):
    def heads(matrix, conv, width):
        y = _convolved(conv, _linear(matrix, x)).view(len(x), -1, width)
        return y.repeat_interleave(m.heads // y.shape[1], 1)

    q, k = heads(m.query, m.query_conv, m.key_dim), heads(m.key, m.key_conv, m.key_dim)
    q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
    v, beta = heads(m.value, m.value_conv, m.value_dim), _linear(m.strength, x).sigmoid()
    step = F.softplus(_linear(m.step, x) + m.forgetting.step_bias)
    alpha = (-m.forgetting.log_rate.exp() * step).exp()
    state, outputs = x.new_zeros(m.heads, m.key_dim, m.value_dim), []
    for t in range(len(x)):
        state = alpha[t, :, None, None] * state
        error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
        state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
        outputs.append(torch.einsum("hkv,hk->hv", state, q[t] / m.key_dim**0.5))
    y = (_rms(torch.stack(outputs), m.config.norm_eps) * m.norm.weight).flatten(1)
    return _linear(m.out, y * F.silu(_linear(m.gate, x)))


def mamba2(m, x):
    options, heads = m.settings, m.settings.n_heads

    def of_heads(matrix, conv, width):
        y = _convolved(conv, _linear(matrix, x)).view(len(x), -1, width)
        return y.repeat_interleave(heads // y.shape[1], 1)

    c, b = of_heads(m.query, m.query_conv, m.state_dim), of_heads(m.key, m.key_conv, m.state_dim)
    u = of_heads(m.value, m.value_conv, m.head_dim)
    step = F.softplus(_linear(m.step, x) + (m.forgetting.step_bias if options.step_bias else 0))
    step = step.clamp(options.min_step, options.max_step)
    state, outputs = x.new_zeros(heads, m.head_dim, m.state_dim), []
    for t in range(len(x)):
        decay = (-step[t] * m.forgetting.log_rate.exp()).exp()
        state = decay[:, None, None] * state + torch.einsum("h,hp,hn->hpn", step[t], u[t], b[t])
        outputs.append(torch.einsum("hpn,hn->hp", state, c[t]) + m.skip[:, None] * u[t])
    y = torch.stack(outputs).flatten(1) * F.silu(_linear(m.gate, x))
    groups = y.view(len(x), options.n_groups if options.norm_by_group else 1, -1)
    return _linear(m.out, _rms(groups, m.config.norm_eps).flatten(1) * m.norm.weight)


def _rnn(m, x, a, b):
    states = [b[0]]
    for t in range(1, len(x)):
        states.append(a[t] * states[-1] + b[t])
    return _linear(m.out, torch.stack(states) * F.silu(_linear(m.gate, x)))


def min_gru(m, x):
    z = _convolved(m.update_conv, _linear(m.update_gate, x)).sigmoid()
    return _rnn(m, x, 1 - z, z * _linear(m.value, x))


def min_lstm(m, x):
    f = _convolved(m.forget_conv, _linear(m.forget_gate, x)).sigmoid()
    i = _convolved(m.input_conv, _linear(m.input_gate, x)).sigmoid()
    return _rnn(m, x, f / (f + i + 1e-4), i * _linear(m.value, x) / (f + i + 1e-4))


def hawk(m, x):
    u = _convolved(m.value_conv, _linear(m.value, x))
    a = (-8 * _linear(m.recurrence_gate, u).sigmoid() * F.softplus(m.rate).repeat(m.heads)).exp()
    return _rnn(m, x, a, (1 - a**2).sqrt() * _linear(m.input_gate, u).sigmoid() * u)
