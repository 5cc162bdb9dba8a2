"""From the body of a chat completion to a chat request."""

from collections.abc import Iterable
from dataclasses import replace

from layerswarm.gateway.chat_request import ChatMessage, ChatRequest, FunctionSpec, ToolCall, effort_for
from layerswarm.gateway.core.bodies import Unsupported
from layerswarm.gateway.errors import ApiError
from layerswarm.gateway.openai.bodies import AllowedTools, Call, ChatBody, Function, Message, Part, Tool, ToolChoice


def chat_request(body: ChatBody, unsupported: Unsupported) -> ChatRequest:
    is_continued = body.continue_final_message or bool(body.messages[-1].prefix)
    if not body.add_generation_prompt and not is_continued:
        unsupported.report("add_generation_prompt: false without continue_final_message", "add_generation_prompt")
    effort = body.reasoning_effort or body.reasoning.effort
    if effort is None and body.reasoning.enabled is not None:
        effort = effort_for(body.reasoning.enabled)
    request = ChatRequest(
        messages=[_message(message, unsupported) for message in body.messages],
        functions=functions_of(body.tools, unsupported),
        parallel_calls=body.parallel_tool_calls,
        schema=body.schema(),
        grammar=body.grammar,
        reasoning_effort=effort,
        template_variables=body.chat_template_kwargs,
        continue_final_message=is_continued,
        parse_special=body.parse_special,
    )
    match body.tool_choice:
        case "none" | "auto" | "required" as choice:
            return replace(request, tool_choice=choice)
        case ToolChoice("function", Function(name)):
            return replace(request, tool_choice="required", allowed_tools=[name], parallel_calls=False)
        case ToolChoice("allowed_tools", _, AllowedTools(tools, mode)):
            names = [function.name for function in functions_of(tools, unsupported)]
            return replace(request, tool_choice=mode, allowed_tools=names)
    raise ApiError(400, "tool_choice lacks the field that its type names.", "tool_choice")


def functions_of(tools: Iterable[Tool], unsupported: Unsupported) -> list[FunctionSpec]:
    functions = []
    for tool in tools:
        function = tool.function
        if tool.type != "function":
            unsupported.report_type("A tool", tool.type, "tools")
        elif function is None:
            raise ApiError(400, "A tool of type function needs the field function.", "tools")
        else:
            strict = bool(function.strict)
            functions.append(FunctionSpec(function.name, function.description, function.parameters, strict))
    return functions


def calls_of(calls: Iterable[Call] | None) -> list[ToolCall]:
    return [ToolCall(call.id or "", call.function.name, call.function.arguments or "{}") for call in calls or ()]


def _message(message: Message, unsupported: Unsupported) -> ChatMessage:
    content = message.content or ""
    if not isinstance(content, str):
        content = "\n".join(_text(part, unsupported) for part in content)
    thoughts = (message.reasoning_content, message.reasoning, message.thinking)
    return ChatMessage(
        role="system" if message.role == "developer" else message.role,
        content=content,
        name=message.name,
        reasoning=next((each for each in thoughts if isinstance(each, str) and each), message.reasoning_content),
        tool_calls=calls_of(message.tool_calls),
        tool_call_id=message.tool_call_id,
    )


def _text(part: Part, unsupported: Unsupported) -> str:
    if part.type in ("text", "refusal"):
        return part.text or part.refusal
    return unsupported.stand_in(part.type, "messages")
